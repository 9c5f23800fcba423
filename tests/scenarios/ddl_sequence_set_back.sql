-- The work that is taken back had also set the key's sequence back.
-- redo: no
--: setup
create table seat (id serial primary key, taken bool);
insert into seat (taken) values (true), (true);
--: bad
update seat set taken = false;
select setval('seat_id_seq', 1, false);
--: probe
insert into seat (taken) values (false);
