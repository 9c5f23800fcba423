-- A trigger worked out another cell of the row from the damaged one.
-- doubt: trigger calc
--: setup
create table line (id int primary key, price int, qty int, total int);
create function calc() returns trigger language plpgsql as $$ begin new.total=new.price*new.qty; return new; end $$;
create trigger calc before update of qty on line for each row execute function calc();
insert into line values (1,10,1,10),(2,20,1,20);
--: bad
update line set price=1;
--: later
update line set qty=3 where id=1;
--: expected
update line set qty = 3 where id = 1;
update line set total = 3 where id = 1;
