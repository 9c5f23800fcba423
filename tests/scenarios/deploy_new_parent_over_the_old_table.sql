--: setup
create table reading (at date, value int);
insert into reading values ('2024-01-01', 1);
--: bad
begin;
alter table reading rename to reading_old;
create table reading (like reading_old) partition by range (at);
alter table reading attach partition reading_old default;
commit;
--: later
insert into reading values ('2024-02-01', 2);
update reading set value = 3 where value = 1;
