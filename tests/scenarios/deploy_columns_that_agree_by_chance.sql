-- Neither a constant, nor one row, nor a rare flag, nor values that a third column has too, show a copy.
-- undo: --save-later saved
--: setup
create table member (id int primary key, is_admin bool default false, left_on date, is_staff int, buyer int, payer int);
insert into member select n, false, null, (n = 3)::int, n + 100, n + 100 from generate_series(1, 30) n;
update member set left_on = '2024-01-01' where id = 2;
--: bad
alter table member add news bool, add seen_on date, add has_paid int, add recipient int;
update member set news = false, seen_on = case when id = 2 then date '2024-01-01' end, has_paid = (id = 3)::int, recipient = buyer;
alter table member drop is_admin, drop left_on, drop is_staff, drop payer;
--: later
update member set news = true, seen_on = '2025-01-01', has_paid = 1, recipient = 7 where id = 1;
--: expected
reset role;
create schema saved;
create table saved.member as select 1 id, true news, date '2025-01-01' seen_on, 1 has_paid, 7 recipient;
