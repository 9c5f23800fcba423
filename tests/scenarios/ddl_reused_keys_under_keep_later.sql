-- undo: --on-conflict keep-later
--: setup
create table invoice (id serial primary key, title text);
create table line (id int primary key, invoice int references invoice);
insert into invoice (title) values ('old 1'), ('old 2');
insert into line values (1, 1), (2, 2);
--: bad
truncate invoice restart identity cascade;
--: later
insert into invoice (title) values ('new');
--: expected
delete from line where id = 1;
update invoice set title = 'new' where id = 1;
