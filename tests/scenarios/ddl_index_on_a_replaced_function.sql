--: setup
create function bucket(n int) returns int language sql immutable as 'select n % 10';
create table job (id int primary key);
create unique index on job (bucket(id));
insert into job values (1);
--: bad
create or replace function bucket(n int) returns int language sql immutable as 'select n % 10 + 100';
--: later
insert into job values (2);
--: probe
insert into job values (12) on conflict do nothing;
