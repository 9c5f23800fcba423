-- The cascade's deletes are in no journal.
-- refused: its foreign key
--: setup
create table visitor (id int primary key);
create unlogged table cookie (visitor int references visitor on delete cascade);
insert into visitor values (1);
insert into cookie values (1);
--: bad
delete from visitor;
