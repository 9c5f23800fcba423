-- A table without a key or the dropped column is attached. The target's parent has both, and an index more.
-- undo: no
--: setup
create table trip (no int primary key, miles int, driver text default 'nobody') partition by range (no);
create index trip_miles on trip (miles);
--: bad
alter table trip drop driver;
drop index trip_miles;
--: later
create table trip_1 (like trip including defaults);
alter table trip attach partition trip_1 for values from (0) to (10);
insert into trip (no, miles) values (1, 30);
