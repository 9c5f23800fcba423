--: setup
create type size as enum ('s', 'l');
create table item (id int primary key, size size not null default 's', sizes size[]);
create index on item (size) where size <> 'l';
create view large as select id, size from item where size = 'l';
create function is_small(size) returns bool language sql as $$ select $1 = 's' $$;
insert into item values (1, 's', '{s,l}'), (2, 'l', null);
--: bad
alter type size add value 'm' before 'l';
update item set size = 'm' where id = 1;
--: later
insert into item values (3, 'l', '{l}');
