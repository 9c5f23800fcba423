-- refused: booking_during_excl
--: setup
create table booking (id int primary key, during int4range, exclude using gist (during with &&) deferrable);
insert into booking values (1, '[1,5)');
--: bad
delete from booking;
--: later
insert into booking values (2, '[4,9)');
