-- refused: seat_team_fkey
--: setup
create table team (id int primary key, name text);
create table seat (id int primary key, team int references team on delete cascade);
insert into team values (1, 'old'), (2, 'two');
insert into seat values (1, 1), (2, 2);
--: bad
delete from seat;
--: later
delete from team where id = 1;
