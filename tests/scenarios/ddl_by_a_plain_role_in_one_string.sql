--: setup
create schema own authorization app;
set role app;
create table own.item (id int primary key, a text, b text);
create table own.gone (id serial primary key);
insert into own.item values (1, 'a', 'b');
insert into own.gone default values;
--: bad
set role app;
alter table own.item drop a \; do $$ begin execute 'drop table own.' || 'gone'; end $$ \; alter table own.item rename b to c;
begin;
savepoint s;
drop table own.item;
rollback to s;
commit;
--: probe
insert into own.gone default values;
