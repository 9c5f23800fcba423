-- A later cascade into a table that the bad work made is no later data.
--: setup
create table shop (id int primary key, phone text);
insert into shop values (1, '111'), (2, '222');
--: bad
create table phone (shop int references shop on delete cascade, number text);
insert into phone select id, phone from shop;
alter table shop drop phone;
--: later
delete from shop where id = 2;
