-- The new column is no plain copy, so its later values are not taken for the old one's.
-- refused: later_data
--: setup
create table fare (id int primary key, euros int);
insert into fare values (1, 0), (2, 3);
--: bad
alter table fare add cents int;
update fare set cents = euros * 100;
alter table fare drop euros;
--: later
update fare set cents = 500 where id = 1;
