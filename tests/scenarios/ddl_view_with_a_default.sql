--: setup
create table item (id int primary key, note text);
create table note (note text);
create view items as select * from item;
alter view items alter note set default 'none';
--: bad
drop view items;
