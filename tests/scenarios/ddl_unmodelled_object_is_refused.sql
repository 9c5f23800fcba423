-- refused: aggregate
--: setup
create table item (id int primary key);
create aggregate total(int) (sfunc = int4pl, stype = int);
insert into item values (1);
--: bad
delete from item;
drop aggregate total(int);
