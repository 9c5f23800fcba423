-- undo: --on-conflict cascade
--: setup
create table team (id int primary key, name text);
create table seat (id int primary key, team int references team on delete cascade);
insert into team values (1, 'old'), (2, 'two');
insert into seat values (1, 1), (2, 2);
--: bad
begin;
insert into team values (3, 'bad');
delete from team where id = 1;
commit;
--: later
insert into seat values (3, 3), (4, 2);
insert into seat values (5, 3);
insert into team values (1, 'new'), (8, 'with it');
insert into seat values (8, 8);
insert into seat values (9, 2);
--: expected
insert into seat values (9, 2);
