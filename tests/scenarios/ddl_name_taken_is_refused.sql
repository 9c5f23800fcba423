-- refused: name back
--: setup
create table item (id int primary key);
--: bad
alter table item rename to item_old;
--: later
create table item (other text);
