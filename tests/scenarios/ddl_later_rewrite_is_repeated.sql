-- No row change and no new definition shows that the values changed.
--: setup
create table item (id int primary key, cents int, price numeric(8, 3), at timestamp, code varchar(9));
insert into item values (1, 199, 1.555, '2026-03-01 12:00', '007'), (2, 250, 2.5, '2026-07-01 12:00', '12');
--: bad
delete from item where id = 1;
update item set cents = 0, price = 0, at = null, code = null;
--: later
set timezone = 'Europe/Berlin';
alter table item alter cents type int using cents / 100;
alter table item alter price type numeric(8, 1), alter at type timestamptz, alter code type int using code::int;
alter table item alter id type bigint;
