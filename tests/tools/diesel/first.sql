-- Diesel sets up an empty database and applies the first migration.
create table if not exists __diesel_schema_migrations (version varchar(50) primary key,
    run_on timestamp not null default current_timestamp);

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into __diesel_schema_migrations (version) values ('20250101000000');
commit;
