-- Knex sets up an empty database and applies the first migration.
create table knex_migrations (id serial primary key, name varchar(255), batch int, migration_time timestamptz);
create table knex_migrations_lock (index serial primary key, is_locked int);
insert into knex_migrations_lock (is_locked) values (0);

begin;
update knex_migrations_lock set is_locked = 1 where is_locked = 0;
select coalesce(max(batch), 0) + 1 as batch from knex_migrations \gset
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into knex_migrations (name, batch, migration_time) values ('20250101000000_create.js', :batch, now());
update knex_migrations_lock set is_locked = 0;
commit;
