-- undo: --on-conflict keep-later
--: setup
create function f() returns int language sql as 'select 1';
create function g() returns int language sql as 'select 1';
--: bad
create or replace function f() returns int language sql as 'select 2';
create or replace function g() returns int language sql as 'select 2';
--: later
create or replace function f() returns int language sql as 'select 3';
