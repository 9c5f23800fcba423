-- x + 1 (bad) + 1 (good) must end as x + 1.
-- undo: --delta wallet.balance
--: setup
create table wallet (id int primary key, balance numeric(20, 2));
insert into wallet values (1, 100.10), (2, 90071992547409.93);
--: bad
update wallet set balance = balance + 1000.01;
--: later
update wallet set balance = balance + 1.05;
update wallet set balance = balance - 30 where id = 1;
