-- undo: --on-conflict overwrite
--: setup
create table item (id int primary key, n int);
insert into item values (1);
--: bad
alter table item add note text;
create table extra (id int);
--: later
update item set note = 'precious', n = 1;
insert into extra values (1);
create view notes as select note from item;
--: expected
update item set n = 1;
