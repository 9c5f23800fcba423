-- refused: cannot hold
--: setup
create table item (id int primary key, name varchar(5));
insert into item values (1, 'short');
--: bad
alter table item alter name type text;
--: later
insert into item values (2, 'far too long');
