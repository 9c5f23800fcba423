-- Laravel sets up an empty database and applies the first migration.
create table migrations (id serial primary key, migration varchar(255) not null, batch int not null);

select coalesce(max(batch), 0) + 1 as batch from migrations \gset
begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
commit;
insert into migrations (migration, batch) values ('2025_01_01_000000_create', :batch);
