-- Drizzle sets up an empty database and applies the first migration.
create schema if not exists drizzle;
create table if not exists drizzle.__drizzle_migrations (id serial primary key, hash text not null, created_at bigint);

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into drizzle.__drizzle_migrations (hash, created_at) values (encode(sha256('create'), 'hex'), 1735689600000);
commit;
