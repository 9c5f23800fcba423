-- The parent comes back alone.
-- undo: --table author --no-dependents
--: setup
create table author (id int primary key);
create table book (id int primary key, author int references author on delete cascade);
insert into author values (1);
insert into book values (1, 1);
--: bad
delete from author;
--: expected
delete from book;
