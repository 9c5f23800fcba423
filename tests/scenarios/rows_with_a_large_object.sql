-- The journal cannot tell what became of the large object.
-- refused: large object
--: setup
create table scan (id int primary key, image oid);
insert into scan values (1, lo_from_bytea(0, 'ink'));
--: bad
delete from scan;
