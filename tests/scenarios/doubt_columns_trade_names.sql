-- Two columns traded names, and a later update wrote one by its name.
-- doubt: by a name that is another's
--: setup
create table box (id int primary key, width int, height int);
insert into box values (1, 2, 3);
--: bad
alter table box rename width to side;
alter table box rename height to width;
alter table box rename side to height;
--: later
update box set width = 9;
--: expected
update box set height = 9;
