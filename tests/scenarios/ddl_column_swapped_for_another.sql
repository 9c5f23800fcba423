--: setup
create table item (id int primary key, price numeric(8, 2), n int);
insert into item values (1, 1.25), (2, 2.75);
--: bad
begin;
alter table item add price_new int;
update item set price_new = price;
alter table item drop price;
alter table item rename price_new to price;
commit;
--: later
update item set n = 1;
insert into item (id, price, n) values (3, 9, 3);
