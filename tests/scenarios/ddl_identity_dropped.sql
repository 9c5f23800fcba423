--: setup
create table item (id int generated always as identity primary key, n int);
insert into item (n) values (1), (2);
--: bad
alter table item alter id drop identity;
--: later
update item set n = 3 where id = 1;
--: probe
insert into item (n) values (4);
