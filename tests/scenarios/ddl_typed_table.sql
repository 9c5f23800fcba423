--: setup
create type pair as (a int, b text);
create table pairs of pair (primary key (a));
create table loose (a int, b text);
insert into pairs values (1, 'x');
--: bad
alter type pair drop attribute b cascade;
alter table pairs not of;
