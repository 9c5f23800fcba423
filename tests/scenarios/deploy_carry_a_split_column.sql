-- Rows that the new code wrote get the parts joined; the others get the value that the split had cut short.
-- undo: --carry "person.address=street || ', ' || town"
--: setup
create table person (id int primary key, address text not null, calls int default 0);
insert into person values (1, '1 Quay, Flat 2, Hull'), (2, '9 Row, Bath'), (3, '4 Mews, York'), (4, '5 End, Rear, Ely');
--: bad
alter table person add street text, add town text;
update person set street = split_part(address, ', ', 1), town = split_part(address, ', ', 2);
alter table person drop address;
--: later
update person set calls = 1 where id = 1;
update person set town = 'Wells' where id = 2;
update person set id = 20, calls = 2 where id = 2;
update person set town = 'Gone' where id = 3;
delete from person where id = 3;
insert into person (id, street, town) values (5, '7 Hill', 'Rye');
--: expected
update person set calls = 1 where id = 1;
update person set id = 20, calls = 2, address = '9 Row, Wells' where id = 2;
delete from person where id = 3;
insert into person values (5, '7 Hill, Rye');
