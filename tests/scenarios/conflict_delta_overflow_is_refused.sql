-- undo: --delta tally.n
-- refused: tally
--: setup
create table tally (id int primary key, n smallint);
insert into tally values (1, 30000);
--: bad
update tally set n = n - 30000;
--: later
update tally set n = n + 30000;
