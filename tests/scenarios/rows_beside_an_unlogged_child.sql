-- The way forward from that refusal: the unlogged table is left out by name.
-- undo: --except table=cookie
--: setup
create table visitor (id int primary key);
create unlogged table cookie (visitor int references visitor on delete cascade);
insert into visitor values (1);
insert into cookie values (1);
--: bad
delete from visitor;
--: expected
delete from cookie;
