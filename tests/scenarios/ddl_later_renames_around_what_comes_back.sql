--: setup
create type size as enum ('s', 'm');
create table item (id int primary key, a int, b int, size size default 's', check (a < b));
create view both_of as select a, b from item where size = 's';
create index on item (a, b);
insert into item values (1, 1, 2), (2, 3, 4);
--: bad
alter table item drop b cascade;
--: later
alter table item rename a to first;
alter table item rename to thing;
alter type size rename value 's' to 'small';
alter table thing add c int default 7;
update thing set first = 0;
