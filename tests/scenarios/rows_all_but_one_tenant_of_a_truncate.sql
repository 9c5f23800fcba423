-- The children of the tenant that is left out stay out too.
-- undo: --except "where='tenant = 8'"
--: setup
create table proj (id int primary key, tenant int);
create table task (id int primary key, proj int references proj on delete cascade);
insert into proj values (1,7),(2,8); insert into task values (1,1),(2,2);
--: bad
truncate proj cascade;
--: expected
delete from proj where tenant<>7;
