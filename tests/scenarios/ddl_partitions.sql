--: setup
create table event (id int, day int, body text, n int default 0, primary key (id, day)) partition by range (day);
create table event_1 partition of event for values from (0) to (10);
create table event_2 partition of event for values from (10) to (20);
create table event_3 partition of event for values from (20) to (30);
create index event_body on event (body);
insert into event select n, n, 'body ' || n from generate_series(1, 29, 4) n;
--: bad
drop table event_1;
alter table event detach partition event_2;
create table event_4 partition of event for values from (30) to (40);
alter table event drop body;
--: later
update event set n = 1 where day >= 20;
