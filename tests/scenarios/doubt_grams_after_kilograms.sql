-- A later weight is in grams, and the column goes back to kilograms.
-- doubt: new unit
--: setup
create table parcel (id int primary key, weight numeric);
insert into parcel values (1, 1.5);
--: bad
alter table parcel alter weight type int using weight * 1000;
--: later
insert into parcel values (2, 750);
