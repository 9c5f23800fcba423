-- Only rows without a value are filled, from the row as it is by now.
-- undo: --fill "order_line.paid=stage = 'paid'" --on-schema-conflict overwrite
--: setup
create table order_line (id int primary key, paid bool not null);
insert into order_line values (1, true), (2, false);
--: bad
alter table order_line add stage text, drop paid;
--: later
insert into order_line values (3, 'open'), (4, 'open');
update order_line set stage = 'paid' where id in (2, 4);
--: expected
insert into order_line values (3, false), (4, true);
