--: setup
create table tag (name text primary key, n bigint generated always as identity (start 10));
insert into tag values ('a'), ('b');
--: bad
alter table tag drop n;
--: later
insert into tag values ('c');
--: probe
insert into tag values ('d');
