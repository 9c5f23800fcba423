--: setup
create table hit (page text, n int);
insert into hit values ('a', 0), ('b', 0), ('x', 0);
--: bad
update hit set page = 'x';
--: later
update hit set n = 1;
