-- refused: whose parent row is gone
--: setup
create table team (id int primary key, name text);
create table seat (id int primary key, team int references team on delete cascade);
insert into team values (1, 'old'), (2, 'two');
insert into seat values (1, 1), (2, 2);
--: bad
drop table seat;
--: later
delete from team where id = 1;
insert into team values (1, 'stranger');
