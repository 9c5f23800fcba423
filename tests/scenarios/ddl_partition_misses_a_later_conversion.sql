-- refused: has missed a later change
-- redo: 
--: setup
create table t (k int primary key, b int) partition by range (k);
create table t1 partition of t for values from (0) to (10);
insert into t values (1, 3);
--: bad
drop table t1;
--: later
alter table t alter b type bigint using b * 100;
