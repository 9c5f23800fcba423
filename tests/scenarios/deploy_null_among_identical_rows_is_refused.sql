-- Without a key, only the dropped column tells which of the rows was emptied.
-- undo: --carry "line.text=body"
-- refused: later_data
--: setup
create table line (page int, text text);
insert into line values (1, 'a'), (1, 'b');
--: bad
alter table line add body text;
update line set body = text;
alter table line drop text;
--: later
update line set body = null where body = 'b';
