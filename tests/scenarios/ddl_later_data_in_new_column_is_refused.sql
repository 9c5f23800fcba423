-- refused: later data
--: setup
create table item (id int primary key);
insert into item values (1);
--: bad
alter table item add note text;
--: later
update item set note = 'precious';
