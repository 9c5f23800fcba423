-- undo: --delta wallet.balance
-- redo: --delta wallet.balance
--: setup
create table wallet (id int primary key, balance numeric(8, 2));
insert into wallet values (1, 10), (2, 20), (3, 30);
--: bad
update wallet set balance = balance + 77;
--: later
update wallet set balance = balance - 1.25;
update wallet set balance = balance + 1.25 where id = 2;
update wallet set id = 4, balance = balance + 1 where id = 3;
