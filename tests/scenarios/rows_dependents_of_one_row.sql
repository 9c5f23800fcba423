-- One author comes back with books, chapters and the count that a trigger keeps.
-- undo: --table author --where "id = 1"
--: setup
create table author (id int primary key);
create table book (id int primary key, author int references author on delete cascade, shelf int);
create table chapter (book int references book on delete cascade);
create table shelf (id int primary key, books int);
insert into author values (1), (2);
insert into book values (1, 1, 1), (2, 2, 2);
insert into chapter values (1), (2);
insert into shelf values (1, 1), (2, 1);
create function uncount() returns trigger language plpgsql as $$
begin update shelf set books = books - 1 where id = old.shelf; return null; end $$;
create trigger uncount after delete on book for each row execute function uncount();
--: bad
delete from author;
--: expected
delete from author where id = 2;
