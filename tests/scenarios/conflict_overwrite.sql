-- undo: --on-conflict overwrite
--: setup
create table item (id int primary key, v text, other text);
insert into item values (1, 'w', 'o'), (2, 'w', 'o');
--: bad
begin;
update item set v = 'y' where id = 1;
delete from item where id = 2;
commit;
--: later
update item set v = 'z', other = 'kept' where id = 1;
insert into item values (2, 'usurper', null);
--: expected
update item set other = 'kept' where id = 1;
