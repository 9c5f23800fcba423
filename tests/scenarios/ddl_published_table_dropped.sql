--: setup
create table item (id int primary key);
create publication feed for table item;
insert into item values (1);
--: bad
drop table item;
