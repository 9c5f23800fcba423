-- A point is a dump, which gives these definitions another wording.
-- redo: no
--: setup
create table job (id int primary key, note text, "it's" varchar(9) check ("it's" in ('a', '::character varying])::text[])')));
create index on job (id) where "it's" not in ('a', 'b');
create view open as select id from job where "it's" in ('a', 'b');
insert into job values (1, 'x', 'a');
--: bad
alter table job drop note;
