-- A trigger copies a damaged price into a later row. For the other product it reads no damage.
-- doubt: such as id=1)
--: setup
create table product (id int primary key, price int);
create table sale (id int primary key, product int, paid int);
create function charge() returns trigger language plpgsql as $$
begin select price into new.paid from product where id = new.product; return new; end $$;
create trigger charge before insert on sale for each row execute function charge();
insert into product values (1, 10), (2, 20);
--: bad
update product set price = 1 where id = 1;
--: later
insert into sale values (1, 1), (2, 2);
--: expected
insert into sale values (1, 1), (2, 2);
update sale set paid = 1 where id = 1;
