-- Both views were refreshed from damaged rows, the upper through a plain view and with a unique index.
--: setup
create table score (id int primary key, points int);
insert into score values (1, 3), (2, 4);
create materialized view scored as select * from score where points > 0;
create view total as select 1 as id, sum(points) as points from scored;
create materialized view board as select * from total;
create unique index on board (id);
--: bad
update score set points = -1;
--: later
refresh materialized view scored;
refresh materialized view board;
--: probe
create table seen as select * from board;
