-- undo: --on-conflict overwrite
-- refused: --renumber
--: setup
create table invoice (id serial primary key, title text);
create table line (id int primary key, invoice int references invoice);
insert into invoice (title) values ('old');
insert into line values (1, 1);
--: bad
truncate invoice restart identity cascade;
--: later
insert into invoice (title) values ('new');
