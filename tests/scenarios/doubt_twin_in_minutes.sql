-- A twin column in minutes took the name of one in hours.
-- doubt: twin with other values
--: setup
create table shift (id int primary key, length int);
insert into shift values (1, 8);
--: bad
alter table shift add minutes int;
update shift set minutes = length * 60;
alter table shift drop length;
alter table shift rename minutes to length;
--: later
insert into shift values (2, 240);
