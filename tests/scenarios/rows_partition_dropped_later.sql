-- Retention drops a partition that had some of the damage.
--: setup
create table hit (year int, url text) partition by list (year);
create table hit_old partition of hit for values in (1);
create table hit_new partition of hit for values in (2);
insert into hit values (1, '/a'), (2, '/b');
--: bad
delete from hit;
--: later
drop table hit_old;
