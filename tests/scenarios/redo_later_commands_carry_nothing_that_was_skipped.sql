-- undo: no
--: setup
create table t (id int primary key, a text, b text default 'good', n int constraint small check (n < 5));
--: bad
alter table t alter a set default 'bad', alter b set default 'bad', set (autovacuum_enabled = off);
alter table t drop constraint small, add constraint small check (n < 666);
--: later
alter table t alter a type varchar(50), alter b type varchar(50);
alter table t alter n type numeric;
alter table t set (fillfactor = 70);
