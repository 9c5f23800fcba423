-- A later write fired a trigger that read the damaged cell of its own row.
-- doubt: trigger bill
--: setup
create table sub (id int primary key, price int, period int);
create table charge (sub int, amt int);
create function bill() returns trigger language plpgsql as $$ begin insert into charge values (new.id,new.price); return null; end $$;
create trigger bill after update of period on sub for each row execute function bill();
insert into sub values (1,10,1),(2,20,1);
--: bad
update sub set price=1;
--: later
update sub set period=2 where id=1;
--: expected
update sub set period = 2 where id = 1;
update charge set amt = 1;
