-- A side that a change lacks is NULL, and a plain column still means either side.
-- undo: --where "new.cents < old.cents and id < 9 or new.id is null and old.cents > 100"
--: setup
create table offer (id int primary key, cents int);
insert into offer values (1, 100), (2, 900), (3, 50), (4, 800), (9, 900);
--: bad
update offer set cents = 500 where id in (1, 2, 9);
delete from offer where id in (3, 4);
--: expected
update offer set cents = 500 where id in (1, 9);
delete from offer where id = 3;
