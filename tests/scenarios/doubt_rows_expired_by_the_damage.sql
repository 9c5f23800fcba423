-- A clean-up removed just the rows that had been given a bad date.
-- doubt: lost every row
--: setup
create table coupon (id int primary key, ends date);
insert into coupon select g, '2999-01-01' from generate_series(1, 4) g;
--: bad
update coupon set ends = '1999-01-01' where id > 1;
--: later
delete from coupon where ends < current_date;
--: expected
delete from coupon where id > 1;
