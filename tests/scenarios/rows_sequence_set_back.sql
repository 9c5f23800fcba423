-- The next default must not collide with a restored row.
--: setup
create table bill (id serial primary key);
insert into bill select nextval('bill_id_seq') from generate_series(1, 3);
--: bad
delete from bill;
select setval('bill_id_seq', 1, false);
--: probe
insert into bill default values;
