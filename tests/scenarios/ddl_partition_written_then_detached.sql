--: setup
create table event (id int primary key, note text) partition by range (id);
create table early partition of event for values from (0) to (10);
create table late partition of event for values from (10) to (20);
insert into event values (1, 'a'), (2, 'b'), (11, 'c');
--: bad
update event set note = null;
alter table event detach partition early;
--: later
insert into event values (12, 'd');
