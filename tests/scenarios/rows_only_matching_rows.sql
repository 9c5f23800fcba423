-- A predicate picks the changes whose before or after image satisfies it.
-- undo: --table doc --where "tenant = 7"
--: setup
create table doc (id int primary key, tenant int);
insert into doc select g, g % 10 from generate_series(1, 100) g;
--: bad
delete from doc where id > 20;
--: expected
delete from doc where id > 20 and tenant <> 7;
