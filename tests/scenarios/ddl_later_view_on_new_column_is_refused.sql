-- refused: view public.notes
--: setup
create table item (id int primary key);
--: bad
alter table item add note text;
--: later
create view notes as select note from item;
