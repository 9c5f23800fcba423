-- The references would come back, and point at nothing.
-- refused: large object
--: setup
create table doc (id int primary key, body oid);
insert into doc values (1,lo_from_bytea(90001,'hi'));
--: bad
begin; select lo_unlink(body) from doc; alter table doc drop body; commit;
--: probe
create table seen as select count(*) from pg_largeobject_metadata;
