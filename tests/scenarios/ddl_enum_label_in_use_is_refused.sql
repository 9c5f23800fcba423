-- refused: label
--: setup
create type size as enum ('s', 'l');
create table item (id int primary key, size size);
--: bad
alter type size add value 'm';
--: later
insert into item values (1, 'm');
