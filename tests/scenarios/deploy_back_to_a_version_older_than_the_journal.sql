-- select: --back-to 10
--: setup
create table schema_migrations (version text primary key);
insert into schema_migrations values ('9'), ('10');
create table page (id int primary key, body text, hits int);
insert into page values (1, 'a', 0), (2, 'b', 0);
--: bad
begin; delete from page where id = 2; insert into schema_migrations values ('11'); commit;
\connect
begin; alter table page drop body; insert into schema_migrations values ('12'); commit;
--: later
update page set hits = 1 where id = 1;
