-- Rows of a dropped partition's range have gone to the default partition since.
--: setup
create table stop (line int, name text) partition by list (line);
create table stop_1 partition of stop for values in (1);
create table stop_other partition of stop default;
insert into stop values (1, 'mill');
--: bad
drop table stop_1;
--: later
insert into stop values (1, 'quay'), (2, 'park');
--: probe
create table seen as select tableoid::regclass::text as holder, name from stop;
