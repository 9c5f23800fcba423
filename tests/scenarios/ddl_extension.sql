--: setup
create extension citext;
create table account (id int primary key, email citext unique, n int);
insert into account values (1, 'Ada@Example.com');
--: bad
drop extension citext cascade;
create extension pg_trgm;
--: later
update account set n = 1;
