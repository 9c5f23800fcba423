--: setup
create table word (id int primary key);
--: bad
create collation plain from "C";
alter table word add text text collate plain;
create aggregate total(int) (sfunc = int4pl, stype = int);
create text search template own (lexize = dsimple_lexize);
create foreign data wrapper nowhere;
create server far foreign data wrapper nowhere;
create user mapping for app server far options (password 'x');
create publication everything for all tables;
alter default privileges grant select on tables to app;
alter default privileges in schema public grant usage on sequences to app;
--: later
insert into word values (1);
