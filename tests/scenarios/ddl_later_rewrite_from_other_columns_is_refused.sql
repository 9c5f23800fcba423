-- refused: cannot be carried
--: setup
create table item (id int primary key, cents int, qty int);
insert into item values (1, 199, 2), (2, 50, 3);
--: bad
delete from item where id = 1;
--: later
alter table item alter cents type int using cents * random();
