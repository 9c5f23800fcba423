--: setup
create table tag (id serial primary key, name text, uses int);
insert into tag (name, uses) values ('a', 0), ('b', 0);
--: bad
alter table tag drop id;
--: later
update tag set uses = 1 where name = 'b';
insert into tag (name) values ('c');
