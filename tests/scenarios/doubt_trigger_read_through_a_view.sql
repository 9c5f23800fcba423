-- A later trigger read the damaged price through a view.
-- doubt: trigger calc
--: setup
create table product (id int primary key, price int);
create view catalog as select id, price as cost from product;
create table line (id int primary key, prod int, charged int);
create function calc() returns trigger language plpgsql as $$ begin select cost into new.charged from catalog where id=new.prod; return new; end $$;
create trigger calc before insert on line for each row execute function calc();
insert into product values (1,10),(2,20);
--: bad
update product set price=1;
--: later
insert into line values (1,1);
--: expected
insert into line values (1, 1);
update line set charged = 1;
