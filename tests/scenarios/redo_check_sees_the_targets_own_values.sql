-- undo: no
-- redo: --set-aside change
-- aside: fails the check
--: setup
create table span (id int primary key, low int, high int, check (low <= high));
insert into span values (1, 0, 5), (2, 0, 50);
--: bad
update span set high = 100;
--: later
update span set low = 10;
--: expected
update span set low = 10 where id = 2;
