-- It finds operators on the search path, and can use a generated column.
-- undo: --where "email = 'AL@X' or twice = 6"
--: setup
create extension citext;
create table login (email citext primary key, n int, twice int generated always as (n * 2) stored);
insert into login values ('al@x', 1), ('bo@x', 2), ('cy@x', 3);
--: bad
update login set n = 0;
--: expected
update login set n = 0 where n = 2;
