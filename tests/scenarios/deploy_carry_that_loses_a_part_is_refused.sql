-- undo: --carry "person.name=first || ' ' || last" --save-later saved
-- refused: later_data
--: setup
create table person (id int primary key, name text);
insert into person values (1, 'A B');
--: bad
alter table person add first text, add last text, drop name;
--: later
update person set first = 'Solo' where id = 1;
