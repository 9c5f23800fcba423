-- undo: no
--: setup
create table seat (id int primary key, place int unique, note text);
insert into seat values (1, 1, 'a'), (2, 2, 'b');
--: bad
alter table seat drop note;
--: later
begin;
update seat set place = -place;
update seat set place = 3 + place;
commit;
