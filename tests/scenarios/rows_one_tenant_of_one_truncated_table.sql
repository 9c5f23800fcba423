-- The child is not named, and its own id has no say in which of its rows come back.
-- undo: --table shop --where "id = 1"
--: setup
create table shop (id int primary key);
create table shelf (id int primary key, shop int references shop on delete cascade);
insert into shop values (1), (2);
insert into shelf values (1, 2), (2, 1);
--: bad
truncate shop cascade;
--: expected
delete from shop where id <> 1;
