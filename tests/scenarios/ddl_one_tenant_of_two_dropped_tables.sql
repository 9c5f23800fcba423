-- The child has no tenant column, and comes back with that tenant's rows.
-- undo: --where "tenant = 7"
--: setup
create table proj (id int primary key, tenant int);
create table task (id int primary key, proj int references proj on delete cascade);
insert into proj values (1,7),(2,8); insert into task values (1,1),(2,2);
--: bad
drop table proj, task;
--: expected
delete from proj where tenant<>7;
