-- dbmate sets up an empty database and applies the first migration.
create table if not exists schema_migrations (version varchar primary key);

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into schema_migrations values ('20250101000000');
commit;
