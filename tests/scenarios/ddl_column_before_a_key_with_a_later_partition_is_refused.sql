-- refused: --columns-last
--: setup
create table log (note text, day int) partition by list (day);
create table rest partition of log default;
insert into log values ('a', 1);
--: bad
alter table log drop note;
--: later
create table second partition of log for values in (2);
