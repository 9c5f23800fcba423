-- redo: no
--: setup
create schema own authorization app;
create table own.item (id serial primary key);
alter table own.item owner to app;
--: bad
begin;
reassign owned by app to postgres;
drop owned by app;
commit;
--: later
insert into own.item default values;
