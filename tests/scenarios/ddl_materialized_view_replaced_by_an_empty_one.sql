-- The view that took the name was never filled; the one that comes back was.
--: setup
create table fare (id int primary key, cents int);
insert into fare values (1, 250);
create materialized view fares as select * from fare;
--: bad
drop materialized view fares;
create materialized view fares as select id from fare with no data;
--: probe
create table seen as select * from fares;
