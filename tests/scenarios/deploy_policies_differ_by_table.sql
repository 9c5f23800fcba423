-- undo: --on-conflict overwrite --on-conflict stock=keep-later --on-conflict quota=cascade --on-schema-conflict keep-later
--: setup
create table stock (id int primary key, n int);
create table flag (id int primary key, n int);
create table quota (id int primary key, n int default 1);
insert into stock values (1, 1), (2, 2); insert into flag values (1, 1); insert into quota values (1, 1), (2, 2);
--: bad
update stock set n = 0; update flag set n = 0; update quota set n = 0 where id = 1;
alter table quota alter n set default 0;
--: later
update stock set n = 5 where id = 1;
update flag set n = 5;
update quota set n = n + 5;
alter table quota alter n set default 9;
--: expected
update stock set n = 5 where id = 1;
alter table quota alter n set default 9;
