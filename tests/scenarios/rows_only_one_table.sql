-- A selection narrows a transaction to one table.
-- undo: --table public.wrong
--: setup
create table wrong (id int primary key, v int);
create table fine (id int primary key, v int);
insert into wrong values (1, 1);
insert into fine values (1, 1);
--: bad
begin;
update wrong set v = 0;
update fine set v = 2;
commit;
--: expected
update fine set v = 2;
