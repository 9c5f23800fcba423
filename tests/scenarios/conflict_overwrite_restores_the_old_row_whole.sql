-- The row that took the key is another row: nothing that was written to it may land on the old one.
-- undo: --on-conflict overwrite
--: setup
create table item (id int primary key, v text, note text);
insert into item values (1, 'old', null);
--: bad
delete from item;
--: later
insert into item values (1, 'new', null);
update item set note = 'about the new one';
--: expected
select;
