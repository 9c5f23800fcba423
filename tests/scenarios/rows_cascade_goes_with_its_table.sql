-- Only the parent's table is named, for the undo and for the redo.
-- undo: --table cust
-- redo: --set-aside change
-- except: table=cust
--: setup
create table cust (id int primary key);
create table buy (id int primary key, cust int references cust on delete cascade);
insert into cust values (1),(2); insert into buy values (1,1),(2,2);
--: bad
delete from cust where id=1;
