-- undo: no
-- redo: --set-aside change
-- aside: other rows refer to it
--: setup
create table team (id int primary key);
create table seat (id int primary key, team int references team);
insert into team values (1), (2);
insert into seat values (1, 1);
--: bad
delete from seat;
--: later
delete from team;
--: expected
delete from team where id = 2;
