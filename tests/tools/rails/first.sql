-- Rails sets up an empty database and applies the first migration.
create table schema_migrations (version varchar primary key);
create table ar_internal_metadata (key varchar primary key, value varchar, created_at timestamp(6) not null,
    updated_at timestamp(6) not null);

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into schema_migrations values ('20250101000000');
commit;
insert into ar_internal_metadata values ('environment', 'default_env', now(), now());
