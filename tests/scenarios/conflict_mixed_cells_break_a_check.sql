-- Each value was valid with the other of its time.
-- refused: span_check
--: setup
create table span (id int primary key, low int, high int, check (low < high));
insert into span values (1, 5, 9);
--: bad
update span set low = 0;
--: later
update span set high = 3;
