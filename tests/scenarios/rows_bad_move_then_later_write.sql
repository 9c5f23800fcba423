-- The row is followed back to its partition.
--: setup
create table reading (id int, yr int, v text, n int, primary key (id, yr)) partition by list (yr);
create table reading_1 partition of reading for values in (1);
create table reading_2 (n int, v text, yr int not null, id int not null);
alter table reading attach partition reading_2 for values in (2);
insert into reading values (1, 1, 'a', 0), (2, 1, 'b', 0);
--: bad
update reading set yr = 2;
--: later
update reading set n = 5 where id = 1;
