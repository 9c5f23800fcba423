-- Nothing enforces a deferrable constraint for a replica.
-- refused: seat_no_key
--: setup
create table seat (id int primary key, no int unique deferrable initially deferred);
insert into seat values (1, 7);
--: bad
update seat set no = 8;
--: later
insert into seat values (2, 7);
