-- Any later write to a row, even one that changes no value, protects all of it.
-- undo: --on-conflict keep-row
--: setup
create table item (id int primary key, v text, version int);
insert into item values (1, 'w', 1), (2, 'w', 1), (3, 'w', 1);
--: bad
update item set v = 'y';
--: later
update item set v = 'y', version = 2 where id = 1;
update item set v = 'y' where id = 2;
--: expected
update item set v = 'y', version = 2 where id = 1;
update item set v = 'y' where id = 2;
