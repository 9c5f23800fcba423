-- refused: cache
--: setup
create table base (id int primary key);
create unlogged table cache (n int);
insert into base values (1);
insert into cache values (1);
--: bad
begin;
delete from base;
update cache set n = 2;
commit;
