-- refused: damaged column
--: setup
create table fee (id int primary key, amount numeric(10, 2));
insert into fee values (1, 19.99), (2, 5.25);
--: bad
alter table fee alter amount type int;
--: later
update fee set amount = amount + 1 where id = 1;
