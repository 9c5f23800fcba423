-- refused: cannot hold
--: setup
create table item (id int primary key, n int);
insert into item values (1, 1);
--: bad
alter table item alter n type numeric(8, 2);
--: later
insert into item values (2, 2.5);
