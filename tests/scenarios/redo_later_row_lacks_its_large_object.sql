-- The row is applied, and the result names the column whose large objects must be copied.
-- undo: no
-- aside: public.scan.image
--: setup
create table scan (id int primary key, image oid);
insert into scan values (1, null);
--: bad
delete from scan;
--: later
insert into scan values (2, 90002);
