-- A view journals nothing of its own, and its trigger has copied a bad price.
-- doubt: worked out from damaged rows
-- rescue: no
--: setup
create table product (id int primary key, price int);
create table line (id int primary key, price int);
insert into product values (1, 10);
create view intake as select id from line;
create function take() returns trigger language plpgsql as $$
begin
  insert into line select new.id, price from product where id = 1;
  return new;
end $$;
create trigger take instead of insert on intake for each row execute function take();
--: bad
update product set price = 0;
--: later
insert into intake values (7);
--: expected
insert into line values (7, 0);
