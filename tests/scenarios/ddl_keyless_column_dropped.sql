--: setup
create table log (kind text, detail text);
insert into log values ('a', 'one'), ('a', 'two'), ('a', 'two'), ('b', null);
--: bad
alter table log drop detail;
--: later
insert into log (kind) values ('c');
delete from log where kind = 'b';
