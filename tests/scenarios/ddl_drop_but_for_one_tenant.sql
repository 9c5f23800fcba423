-- A dropped table comes back without one tenant's rows.
-- undo: --except "where=tenant=8"
--: setup
create table note (id int primary key, tenant int);
insert into note values (1, 7), (2, 8);
--: bad
drop table note;
--: expected
delete from note where tenant = 8;
