-- The copy that took the table's name lacks some rows, so it may have left the deleted one out too.
-- doubt: replaced by a copy
--: setup
create table track (id int primary key, plays int);
insert into track values (1, 0), (2, 0), (3, 7);
--: bad
delete from track where id = 1;
--: later
begin;
alter table track rename to track_old;
create table track (like track_old, constraint new_key primary key (id));
insert into track select * from track_old where plays > 0;
commit;
