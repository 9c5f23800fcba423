-- A later row names a team by a number that will mean a club again.
-- doubt: goes back to public.club
--: setup
create table club (id int primary key);
create table team (id int primary key);
create table player (id int primary key, side int references club);
insert into club values (1);
insert into team values (1);
--: bad
alter table player drop constraint player_side_fkey, add constraint player_team foreign key (side) references team;
--: later
insert into player values (1, 1);
