--: setup
create table shop (id int primary key);
create table sale (id int, shop int references shop, day int, unique (id, day)) partition by list (day);
create table monday (id int, shop int, day int);
create unique index monday_own on monday (id, day);
alter table monday add constraint monday_key unique using index monday_own;
alter table sale attach partition monday for values in (1);
create table tuesday partition of sale for values in (2);
create index by_shop on only sale (shop);
create index monday_by_shop on monday (shop);
alter index by_shop attach partition monday_by_shop;
insert into shop values (1);
insert into sale values (1, 1, 1), (2, 1, 2);
--: bad
drop index by_shop;
alter table sale detach partition monday;
alter table sale drop constraint sale_id_day_key, drop constraint sale_shop_fkey;
