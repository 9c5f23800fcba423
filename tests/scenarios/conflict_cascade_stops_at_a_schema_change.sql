-- undo: --on-conflict cascade
-- refused: CREATE TABLE
--: setup
create table team (id int primary key, name text);
create table seat (id int primary key, team int references team on delete cascade);
insert into team values (1, 'old'), (2, 'two');
insert into seat values (1, 1), (2, 2);
--: bad
update team set name = 'bad';
--: later
begin;
update team set name = 'again';
create table extra ();
commit;
