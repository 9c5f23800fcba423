-- Kysely sets up an empty database and applies the first migration.
create table if not exists kysely_migration (name varchar(255) primary key, timestamp varchar(255) not null);
create table if not exists kysely_migration_lock (id varchar(255) primary key, is_locked int not null default 0);
insert into kysely_migration_lock values ('migration_lock', 0);

\set iso 'to_char(clock_timestamp() at time zone ''UTC'', ''YYYY-MM-DD"T"HH24:MI:SS.MS"Z"'')'
begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into kysely_migration values ('2025-01-01-create', :iso);
commit;
