-- The way forward from that refusal: the rows come back, and the result says what is not known.
-- undo: --skip-irreversible
-- partial: large object
--: setup
create table scan (id int primary key, image oid);
insert into scan values (1, lo_from_bytea(90001, 'ink'));
--: bad
delete from scan;
