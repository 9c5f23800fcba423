-- refused: cache
--: setup
create unlogged table cache (id int primary key);
insert into cache values (1);
--: bad
drop table cache;
