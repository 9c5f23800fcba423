-- refused: row type
--: setup
create table item (id int primary key, note text);
create table snapshot (id int primary key, item item);
insert into snapshot values (1, '(1,kept)');
--: bad
alter table item drop note;
