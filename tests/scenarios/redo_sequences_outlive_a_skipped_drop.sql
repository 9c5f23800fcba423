-- undo: no
--: setup
create table s (id serial primary key);
create sequence free;
create sequence restarted;
--: before
insert into s select from generate_series(1, 100);
delete from s where id > 50;
select count(nextval('free') + nextval('restarted')) from generate_series(1, 100);
--: bad
drop table s;
drop sequence free;
alter sequence restarted restart;
--: probe
insert into s default values;
create table drawn as select nextval('free') as a, nextval('restarted') as b;
