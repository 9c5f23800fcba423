-- The expression reads a generated column, and a word in a string is no column.
-- undo: --carry "tag.label=loud || ' note'" --save-later kept
--: setup
create table tag (n int, label text);
insert into tag values (1, 'a'), (1, 'a'), (2, 'b');
--: bad
alter table tag add word text, add loud text generated always as (upper(word)) stored, add note text, drop label;
--: later
update tag set word = 'c' where n = 2;
insert into tag (n, note) values (3, 'only here');
--: expected
update tag set label = 'C note' where n = 2;
insert into tag values (3, null);
reset role;
create schema kept;
create table kept.tag as select 3 n, null::text word, 'only here' note;
