--: setup
create schema kit;
create collation kit.plain from "C";
create type kit.grade as enum ('a', 'b');
create function kit.rank(kit.grade) returns int language sql immutable as 'select 1';
create cast (kit.grade as int) with function kit.rank as assignment;
create function kit.near(int, int) returns bool language sql immutable as 'select abs($1 - $2) < 2';
create operator kit.=~ (function = kit.near, leftarg = int, rightarg = int, commutator = operator(kit.=~));
create aggregate kit.total(int) (sfunc = int4pl, stype = int, initcond = '0');
create operator class kit.backwards for type int using btree as operator 1 >, operator 3 =, operator 5 <, function 1 btint4cmp;
create text search dictionary kit.words (template = simple);
create text search configuration kit.search (copy = english);
create foreign data wrapper nowhere;
create server far foreign data wrapper nowhere options (host 'far');
create foreign table kit.remote (id int options (name 'key'), note text not null) server far options (name 'notes');
create table kit.word (id int primary key, text text collate kit.plain);
create publication words for table kit.word with (publish = 'insert');
grant usage on foreign server far to app;
comment on aggregate kit.total(int) is 'sum';
insert into kit.word values (1, 'x');
--: bad
drop publication words;
drop schema kit cascade;
drop foreign data wrapper nowhere cascade;
