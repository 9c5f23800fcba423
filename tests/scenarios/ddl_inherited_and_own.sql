-- undo: --columns-last
-- redo: 
--: setup
create table account (id int, balance int, constraint sound check (balance >= 0));
create table savings (balance int, rate int, constraint sound check (balance >= 0)) inherits (account);
insert into savings values (1, 5, 2);
--: bad
alter table account drop constraint sound;
alter table account alter balance type bigint;
alter table only account drop id;
