-- undo: no
--: setup
create table item (id int primary key);
grant select on item to app with grant option;
set role app;
grant select on item to public;
reset role;
insert into item values (1);
--: bad
delete from item;
