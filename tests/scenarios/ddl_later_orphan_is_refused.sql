-- refused: child_parent_fkey
--: setup
create table parent (id int primary key);
create table child (id int primary key, parent int references parent);
insert into parent values (1);
insert into child values (1, 1);
--: bad
drop table parent cascade;
--: later
insert into child values (2, 99);
