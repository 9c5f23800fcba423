-- undo: --delta tally.n
-- refused: tally
--: setup
create table tally (id int primary key, n int);
insert into tally values (1, 3);
--: bad
update tally set n = null;
--: later
update tally set n = 5;
