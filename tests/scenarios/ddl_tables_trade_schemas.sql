-- Two tables with like indexes traded schemas, and a later insert went by the name.
-- redo: no
--: setup
create schema stage; create schema tmp;
create table t (id int primary key, v text); create table stage.t (id int primary key, v text);
insert into t values (1,'live'); insert into stage.t values (1,'stage');
--: bad
begin; alter table t set schema tmp; alter table stage.t set schema public; alter table tmp.t set schema stage; commit;
--: later
insert into t values (2,'later');
