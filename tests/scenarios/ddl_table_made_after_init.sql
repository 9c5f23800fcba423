--: setup
select 1;
--: before
create table item (id int primary key, a text, b text);
insert into item values (1, 'a', 'b'), (2, 'c', 'd');
alter table item add c int default 5;
alter table item rename a to z;
update item set b = 'e' where id = 2;
create table made as select * from item;
truncate made;
insert into made select * from item where id = 1;
--: bad
alter table item drop z, drop c;
drop table made;
