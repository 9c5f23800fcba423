--: setup
create type size as enum ('s', 'm');
create table item (id int primary key, cents int, size size);
insert into item values (1, 199, 's'), (2, 50, 'm');
--: bad
create temp table ids as select 1 as id;
create index on ids (id);
alter table ids add primary key (id), alter id type bigint;
delete from item using ids where item.id = ids.id;
drop table ids;
