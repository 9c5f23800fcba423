-- undo: --column item.price
--: setup
create table item (id int primary key, price int, stock int);
insert into item values (1, 10, 5);
--: bad
update item set price = 0, stock = 4;
insert into item values (2, 1, 1);
--: expected
update item set stock = 4;
insert into item values (2, 1, 1);
