-- The application replaces a list by deleting it and inserting what it had read.
-- doubt: inserted again
--: setup
create table step (id int primary key, minutes int);
insert into step values (1, 5), (2, 7);
--: bad
update step set minutes = 0;
--: later
begin;
delete from step where id = 1;
insert into step values (1, 0);
commit;
