--: setup
create table log (day int, note text, size int, primary key (day)) partition by range (day);
create table early partition of log for values from (0) to (10);
create table late partition of log for values from (10) to (20);
create index on log (size);
create table animal (name text, legs int, age int);
create table bird (wings int) inherits (animal);
insert into log values (1, 'a', 5), (11, 'b', 6);
insert into bird values ('tit', 2, 1, 2);
--: bad
alter table log drop note;
alter table animal drop legs;
--: later
update log set size = 7;
update bird set age = 2;
