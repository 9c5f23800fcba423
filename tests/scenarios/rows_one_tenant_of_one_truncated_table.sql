-- The children are not named, and come back for the one project.
-- undo: --table proj --where "id = 1"
--: setup
create table proj (id int primary key, tenant int);
create table task (id int primary key, proj int references proj on delete cascade);
create table note (id int primary key, task int references task on delete cascade);
insert into proj values (1,7),(2,8); insert into task values (1,1),(2,2); insert into note values (1,1),(2,2);
--: bad
truncate proj cascade;
--: expected
delete from proj where tenant<>7;
