-- undo: no
-- redo: --set-aside change
-- aside: was set aside, or has another key
--: setup
create table team (id int primary key, name text);
create table seat (id int primary key, team int references team);
insert into team values (1, 'old');
--: bad
truncate team cascade;
--: later
insert into team values (1, 'new'), (2, 'two');
insert into seat values (1, 1), (2, 2);
--: expected
insert into team values (2, 'two');
insert into seat values (2, 2);
