--: setup
create table animal (id int primary key, name text default 'x', legs int check (legs >= 0));
create table dog (tricks int) inherits (animal);
create table cat (lives int) inherits (animal);
insert into animal values (1, 'any', 2);
insert into dog values (2, 'rex', 4, 1);
insert into cat values (3, 'tom', 4, 9);
--: bad
drop table cat;
alter table animal drop name;
--: later
update dog set legs = 3;
