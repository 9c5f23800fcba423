--: setup
create table item (id serial primary key, name text not null, note text);
create index on item (name);
insert into item (name, note) values ('one', 'first'), ('two', 'second');
--: bad
drop table item;
create table item (id serial primary key, name text not null);
--: later
insert into item (id, name) values (10, 'ten');
