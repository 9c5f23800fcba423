-- undo: no
-- aside: alter it there by hand
--: setup
create function f() returns int language sql as 'select 1';
create function g() returns int language sql as 'select 1';
--: bad
create or replace function f() returns int language sql security definer as 'select 666';
--: later
alter function f() stable;
alter function g() stable;
--: expected
alter function g() stable;
