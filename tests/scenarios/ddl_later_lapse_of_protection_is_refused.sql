-- refused: lapsed
--: setup
create type size as enum ('s', 'm');
create table item (id int primary key, cents int, size size);
insert into item values (1, 199, 's'), (2, 50, 'm');
--: bad
update item set cents = 0;
--: later
alter publication walback_changes drop table item;
update item set cents = 1;
update item set cents = 0;
