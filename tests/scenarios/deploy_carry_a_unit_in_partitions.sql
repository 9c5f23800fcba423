-- Later weights are in kilos. A row that only moves to another partition keeps its grams.
-- undo: --carry "parcel.weight=weight * 1000"
--: setup
create table parcel (id int, zone int, weight bigint, primary key (id, zone)) partition by list (zone);
create table near partition of parcel for values in (1);
create table far partition of parcel for values in (2);
insert into parcel values (1, 1, 2499), (2, 1, 3501), (3, 2, 7250);
--: bad
alter table parcel alter weight type int using weight / 1000;
--: later
update parcel set zone = 2 where id = 1;
update parcel set zone = 2, weight = 9 where id = 2;
insert into parcel values (4, 1, 5);
--: expected
update parcel set zone = 2 where id = 1;
update parcel set zone = 2, weight = 9000 where id = 2;
insert into parcel values (4, 1, 5000);
