-- redo: no
--: setup
create table mine (id serial primary key, note text);
create table shared (id int);
alter table mine owner to app;
grant select, update (id) on shared to app;
alter default privileges grant select on tables to app;
insert into mine (note) values ('a');
--: bad
drop owned by app;
