-- The references would come back, and point at nothing.
-- refused: large object
--: setup
create table doc (id int primary key, parts oid[]);
insert into doc values (1,array[lo_from_bytea(90001,'hi')]);
--: bad
begin; select lo_unlink(parts[1]) from doc; delete from doc; commit;
--: probe
create table seen as select count(*) from pg_largeobject_metadata;
