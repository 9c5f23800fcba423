--: setup
create table item (id int primary key, a text, b text);
insert into item values (1, 'a', 'b');
--: bad
begin isolation level serializable;
update item set a = 'changed';
alter table item drop a;
create index on item (b);
commit;
