-- names: 20250101000000 20250102000000 20250103000000 20250104000000
-- The Supabase CLI sets up its table on every run, and sends each file with its row as one pipeline: one transaction.
begin;
create schema if not exists supabase_migrations;
create table if not exists supabase_migrations.schema_migrations (version text primary key);
alter table supabase_migrations.schema_migrations add if not exists statements text[];
alter table supabase_migrations.schema_migrations add if not exists name text;
commit;
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into supabase_migrations.schema_migrations (version, name, statements)
    values ('20250102000000', 'tier', array[
    $$alter table customer add tier text$$,
    $$update customer set tier = 'basic'$$]);
commit;

begin;
update customer set email = upper(email);
insert into supabase_migrations.schema_migrations (version, name, statements)
    values ('20250103000000', 'shout', array[
    $$update customer set email = upper(email)$$]);
commit;

begin;
create index customer_email on customer (email);
alter table customer drop name;
insert into supabase_migrations.schema_migrations (version, name, statements)
    values ('20250104000000', 'forget', array[
    $$create index customer_email on customer (email)$$,
    $$alter table customer drop name$$]);
commit;
