--: setup
create table seat (id int primary key, row_name text, number int);
create unique index one_each on seat (row_name, number);
insert into seat values (1, 'a', 1);
--: before
reindex table concurrently seat;
--: bad
drop index one_each;
alter table seat drop constraint seat_pkey;
