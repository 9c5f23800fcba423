-- The Supabase CLI sets up an empty database and applies the first migration.
begin;
create schema if not exists supabase_migrations;
create table if not exists supabase_migrations.schema_migrations (version text primary key);
alter table supabase_migrations.schema_migrations add if not exists statements text[];
alter table supabase_migrations.schema_migrations add if not exists name text;
commit;

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into supabase_migrations.schema_migrations (version, name, statements)
    values ('20250101000000', 'create', array[
    $$create table customer (id int primary key, name text, email text, visits int not null default 0)$$,
    $$insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy',
    'cy@example.com')$$]);
commit;
