-- Two tables traded names, and so did two columns of a third. Later inserts went by the names.
-- redo: no
--: setup
create table rate (code text primary key, percent int);
create table rate_next (code text primary key, percent int);
create table box (id int primary key, width int, height int, label text);
insert into rate values ('a', 1);
insert into rate_next values ('a', 2);
insert into box values (1, 2, 3, null);
--: bad
begin;
alter table rate rename to spare;
alter table rate_next rename to rate;
alter table spare rename to rate_next;
alter table box rename width to side;
alter table box rename height to width;
alter table box rename side to height;
commit;
--: later
insert into rate values ('b', 3);
insert into rate_next values ('b', 4);
insert into box (id, width, height) values (2, 20, 30);
update box set label = 'new' where id = 2;
