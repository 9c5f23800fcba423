-- The shadow lacks a column whose domain has a default, so a later row must not come back with NULL there.
-- refused: later_data
--: setup
create domain state as text default 'draft';
create table essay (id int primary key, title text, state state);
insert into essay values (1, 'a', 'done');
--: bad
create table essay_new (id int primary key, title text);
insert into essay_new select id, title from essay;
begin; alter table essay rename to essay_old; alter table essay_new rename to essay; commit;
--: later
insert into essay (id, title) values (2, 'b');
