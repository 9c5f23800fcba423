-- It would have removed the restored rows too.
--: setup
create table item (id int primary key, v text);
insert into item values (1, 'a'), (2, 'b');
--: bad
delete from item where id = 1;
update item set v = 'x';
--: later
truncate item;
insert into item values (2, 'x');
