-- undo: --table one
--: setup
create table one (id int primary key, a text);
create table two (id int primary key, a text);
insert into one values (1, 'a');
insert into two values (1, 'a');
--: bad
begin;
alter table one drop a;
alter table two drop a;
truncate one, two;
commit;
--: expected
alter table two drop a;
truncate two;
