-- The damaged table was rebuilt twice, once keeping the old one, and written in between.
-- redo: no
--: setup
create table track (id int primary key, title text, plays int);
insert into track select g, 't' || g, g from generate_series(1, 5) g;
--: bad
delete from track where id = 1;
update track set plays = -1 where id = 2;
insert into track values (9, 'stray', 0);
--: later
create table track_b (plays bigint, title text, id bigint constraint b_key primary key);
insert into track_b select plays, title, id from track;
begin;
update track set title = 'renamed' where id = 2;
update track_b set title = 'renamed' where id = 2;
drop table track;
alter table track_b rename to track;
commit;
delete from track where id = 3;
begin;
alter table track rename to track_old;
create table track (like track_old, constraint c_key primary key (id));
insert into track select * from track_old;
commit;
update track set title = 'again' where id = 2;
