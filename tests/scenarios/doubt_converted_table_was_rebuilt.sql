-- The copy that replaced the table was made from its converted values.
-- doubt: replaced by a copy
--: setup
create table fare (id int, price numeric);
insert into fare values (1, 2.5);
--: bad
alter table fare alter price type numeric using price * 100;
--: later
begin;
create table fare_new (id bigint, price numeric);
insert into fare_new select * from fare;
alter table fare rename to fare_old;
alter table fare_new rename to fare;
commit;
--: expected
alter table fare rename to fare_old;
create table fare (id bigint, price numeric);
insert into fare values (1, 250.0);
