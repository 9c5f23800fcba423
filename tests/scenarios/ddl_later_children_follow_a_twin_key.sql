-- A key was replaced by a twin that counts the other way, and a later child names its parent by that.
-- redo: no
--: setup
create table team (id int primary key, name text unique);
create table player (name text primary key, team int references team);
insert into team values (1, 'red'), (2, 'blue');
insert into player values ('ann', 1);
--: bad
begin;
alter table team add twin bigint;
update team set twin = 3 - id;
alter table player add twin bigint;
update player set twin = 3 - team;
alter table player drop team;
alter table team drop id;
alter table team rename twin to id;
alter table player rename twin to team;
alter table team add primary key (id);
alter table player add foreign key (team) references team;
commit;
--: later
insert into player (name, team) select 'bo', id from team where name = 'blue';
