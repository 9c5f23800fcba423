-- undo: --except op=ddl,truncate
--: setup
create type size as enum ('s', 'm');
create table item (id int primary key, cents int, size size);
insert into item values (1, 199, 's'), (2, 50, 'm');
--: bad
delete from item;
create index on item (cents);
--: expected
create index on item (cents);
