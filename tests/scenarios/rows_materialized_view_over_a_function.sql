-- One view reads the damaged table through a view, the other through a function.
--: setup
create table sale (id int primary key, amt int);
insert into sale values (1,10),(2,20);
create view v as select * from sale;
create function total() returns bigint language sql stable as 'select sum(amt) from public.sale';
create materialized view m1 as select sum(amt) s from v;
create materialized view m2 as select total() s;
--: bad
update sale set amt=0;
--: later
refresh materialized view m1; refresh materialized view m2;
--: probe
create table seen as select 'm1' n,s from m1 union all select 'm2',s from m2;
