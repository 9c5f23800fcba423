-- refused: later change of type
--: setup
create function cents(int) returns int immutable language sql as 'select $1 * 100';
create table fee (id int primary key, amount int);
insert into fee values (1, 19), (2, 5);
--: bad
delete from fee where id = 1;
--: later
alter table fee alter amount type bigint using cents(amount);
create or replace function cents(int) returns int immutable language sql as 'select $1 * 3';
