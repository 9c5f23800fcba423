-- The twin has the name, and the original was kept for a later release to drop.
--: setup
create table rate (id int primary key, percent numeric(5, 2) default 1);
insert into rate values (1, 7.25), (2, 19.5);
--: bad
alter table rate add whole int;
update rate set whole = percent;
alter table rate rename percent to percent_old;
alter table rate rename whole to percent;
--: later
update rate set percent = 8 where id = 1;
insert into rate (id, percent) values (3, 21);
