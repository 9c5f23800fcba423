-- undo: --skip-irreversible
-- partial: collation
--: setup
create table item (id int primary key, note text);
create collation mine from "C";
insert into item values (1, 'a');
--: bad
alter table item drop note;
drop collation mine;
--: expected
drop collation mine;
