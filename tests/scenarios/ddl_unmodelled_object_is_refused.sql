-- refused: text search template
--: setup
create table item (id int primary key);
create text search template plain (lexize = dsimple_lexize);
insert into item values (1);
--: bad
delete from item;
drop text search template plain;
