-- undo: no
--: setup
create type mood as enum ('sad', 'glad');
create table day (id int primary key, mood mood, moods mood[]);
--: bad
alter type mood rename value 'sad' to 'very blue';
--: later
alter type mood add value 'calm' before 'glad';
insert into day values (1, 'very blue', '{"very blue",calm}'), (2, 'calm', null);
--: expected
alter type mood add value 'calm' before 'glad';
insert into day values (1, 'sad', '{sad,calm}'), (2, 'calm', null);
