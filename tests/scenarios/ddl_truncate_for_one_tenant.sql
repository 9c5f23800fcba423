-- Of the rows that a TRUNCATE took, one tenant's come back.
-- undo: --where "tenant = 7"
--: setup
create table note (id int primary key, tenant int);
insert into note values (1, 7), (2, 8), (3, 7);
--: bad
truncate note;
--: expected
delete from note where tenant <> 7;
