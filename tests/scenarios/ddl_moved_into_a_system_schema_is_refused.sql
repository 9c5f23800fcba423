-- refused: system
--: setup
create table item (id int primary key);
--: bad
alter table item set schema pg_catalog;
