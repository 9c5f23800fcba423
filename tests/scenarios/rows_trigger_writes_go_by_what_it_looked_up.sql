-- The trigger wrote two rows for one customer and none for the other, so their order misleads.
-- undo: --table cust --where "id = 1"
-- redo: --set-aside change
-- except: table=cust where='id = 1'
--: setup
create table cust (id int primary key);
create table seat (id int primary key, cust int, active bool);
insert into cust values (1),(2); insert into seat values (1,1,true),(2,1,true);
create function f() returns trigger language plpgsql as $$ begin update seat set active=false where cust=old.id; return null; end $$;
create trigger f after delete on cust for each row execute function f();
--: bad
delete from cust;
--: expected
delete from cust where id=2;
