-- A restored row is converted as the others were: with that session's order of day and month, and its search path.
--: setup
create schema metric;
create function public.base(int) returns int language sql immutable as 'select $1 * 12';
create function metric.base(int) returns int language sql immutable as 'select $1 * 100';
create table plank (id int primary key, cut text, length int);
insert into plank values (1, '01/02/2020', 2), (2, '03/04/2020', 3);
--: bad
delete from plank where id = 1;
--: later
set datestyle = 'ISO, DMY';
set search_path = metric, public;
alter table plank alter cut type date using cut::date, alter length type bigint using base(length);
