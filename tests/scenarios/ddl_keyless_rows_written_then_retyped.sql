--: setup
create table reading (sensor int, value numeric(4, 1), note text);
insert into reading values (1, 1.1), (1, 1.1), (1, 2.2), (1, 3.3);
--: bad
update reading set note = 'x' where value > 2;
update reading set note = null where value > 2;
alter table reading alter value type int;
--: later
insert into reading values (2, 5);
