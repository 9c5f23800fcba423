-- Later work replaced the damaged column by a twin. The undo can only mend the other column.
-- doubt: twin that was filled after the damage
--: setup
create table toll (id int primary key, road text, cents int);
insert into toll values (1, 'north', 100);
--: bad
update toll set road = null, cents = 0;
--: later
begin;
alter table toll add wide bigint;
update toll set wide = cents;
alter table toll drop cents;
alter table toll rename wide to cents;
commit;
--: expected
alter table toll drop cents;
alter table toll add cents bigint;
update toll set cents = 0;
