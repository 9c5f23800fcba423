-- undo: --skip-irreversible
-- partial: text search template
--: setup
create table item (id int primary key, note text);
create text search template plain (lexize = dsimple_lexize);
insert into item values (1, 'a');
--: bad
alter table item drop note;
drop text search template plain;
--: expected
drop text search template plain;
