--: setup
create table price (sku text primary key, cents int);
create table log (line text);
insert into price values ('a', 1), ('b', 2), ('c', 3);
insert into log values ('x'), ('x'), (null);
update price set cents = 4 where sku = 'c';
--: bad
begin;
insert into log values ('before');
truncate price, log;
insert into price values ('a', 100), ('b', 2), ('z', 26);
commit;
--: later
insert into price values ('d', 5);
insert into log values ('x');
