-- Without the bad work, the later cascade would not have reached the seat.
-- refused: deleted later along with a parent
--: setup
create table team (id int primary key);
create table seat (id int primary key, team int references team on delete cascade);
insert into team values (1), (2);
insert into seat values (1, 1);
--: bad
update seat set team = 2;
--: later
delete from team where id = 2;
