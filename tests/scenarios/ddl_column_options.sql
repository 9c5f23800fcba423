-- Some servers keep an option of their own beside the user's, which changes with a column's type.
--: setup
create table t (id int primary key, a int, b int, c int);
alter table t alter a set (n_distinct = 4), alter b set (n_distinct = -1, n_distinct_inherited = 2);
create view v as select id, b from t;
create materialized view m as select id, b from t;
alter materialized view m alter b set (n_distinct = 7);
insert into t values (1, 2, 3, 4);
refresh materialized view m;
--: bad
alter table t drop b cascade;
alter table t alter a type bigint, alter a reset (n_distinct), alter c set (n_distinct = 9);
--: later
alter table t alter c type bigint;
