--: setup
create type size as enum ('s', 'm', 'a "b"');
create table item (id int primary key, size size, sizes size[]);
insert into item values (1, 's', '{s,m,NULL}'), (2, 'm', '{"a \"b\""}');
--: bad
delete from item where id = 1;
update item set size = 's', sizes = '{}' where id = 2;
--: later
alter type size rename value 's' to 'x s';
alter type size rename value 'm' to 's';
alter type size rename value 'a "b"' to 'plain';
