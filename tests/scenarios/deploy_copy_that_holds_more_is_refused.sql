-- The old column would round the later value.
-- refused: later_data
--: setup
create table dose (id int primary key, mg numeric(6, 1));
insert into dose values (1, 2.5);
--: bad
alter table dose add exact numeric(8, 3);
update dose set exact = mg;
alter table dose drop mg;
--: later
update dose set exact = 2.125;
