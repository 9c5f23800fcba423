-- Damaged rows leave the default partition for a new one, and are written there.
-- redo: no
--: setup
create table meter (id int primary key, level int, note text) partition by range (id);
create table meter_rest partition of meter default;
insert into meter values (1, 10), (2, 20), (30, 30);
--: bad
update meter set level = 0;
--: later
begin;
create table meter_low (like meter);
create temp table moving as select * from meter where id < 10;
delete from meter where id < 10;
insert into meter_low select * from moving;
alter table meter attach partition meter_low for values from (0) to (10);
commit;
update meter set note = 'read' where id = 2;
