-- undo: --renumber invoice
--: setup
create table invoice (id serial primary key, title text);
create table line (id int primary key, invoice int references invoice, body text);
insert into invoice (title) values ('old 1'), ('old 2'), ('old 3');
insert into line values (1, 1, 'of old 1'), (2, 3, 'of old 3');
--: bad
truncate invoice restart identity cascade;
--: later
insert into invoice (title) values ('new 1'), ('new 2');
insert into line values (3, (select id from invoice where title = 'new 1'), 'of new 1');
--: probe
insert into invoice (title) values ('next');
