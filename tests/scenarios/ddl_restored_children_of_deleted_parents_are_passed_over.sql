-- undo: --on-conflict keep-later
--: setup
create table team (id int primary key);
create table seat (id int primary key, team int references team on delete cascade);
create table desk (id int primary key, team int references team on delete set null);
insert into team values (1), (2);
insert into seat values (1, 1), (2, 2);
insert into desk table seat;
--: bad
drop table seat;
alter table desk drop team;
--: later
delete from team where id = 1;
