-- Halfway through the shift, two rows are the same in every column.
--: setup
create table queue (pos int primary key deferrable, note text);
insert into queue select generate_series(1, 4);
--: bad
update queue set pos = pos + 1;
--: later
update queue set note = 'kept' where pos = 3;
--: expected
update queue set note = 'kept' where pos = 2;
