-- Later transactions that depend on the bad one go with it, transitively; the others stay.
-- undo: --on-conflict cascade
--: setup
create table cell (id int primary key, v int);
insert into cell values (1, 1), (2, 2), (3, 3), (4, 4);
--: bad
update cell set v = 100 where id = 1;
--: later
update cell set v = v + 1 where id in (1, 2);
update cell set v = v + 1 where id in (2, 3);
update cell set v = 40 where id = 4;
--: expected
update cell set v = 40 where id = 4;
