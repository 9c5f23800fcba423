--: setup
create table animal (id int primary key, v text);
create table dog (bark text) inherits (animal);
insert into animal values (1, 'a');
insert into dog values (1, 'd', 'woof');
--: bad
update animal set v = 'x';
--: later
update dog set bark = 'yip';
