-- A change of type that lost nothing is no damage to a later write.
--: setup
create table tip (id int primary key, amount int);
insert into tip values (1, 5), (2, 6);
--: bad
alter table tip alter amount type numeric(8, 1);
--: later
update tip set amount = 7 where id = 2;
