--: setup
create table item (id int primary key, name text, note text, n int default 0);
insert into item values (1, 'one', 'first'), (2, 'two', 'second'), (3, 'three', 'third');
--: bad
begin;
create table item_new (id int primary key, name text, n int default 0);
insert into item_new select id, upper(name), n from item where id < 3;
drop table item;
alter table item_new rename to item;
commit;
--: later
update item set n = 5 where id = 1;
insert into item (id, name) values (4, 'four');
