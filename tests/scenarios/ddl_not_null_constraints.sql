-- postgres: 18
--: setup
create domain code as text constraint given not null;
create table part (id int, name text constraint named not null, size int) partition by list (id);
create table rest partition of part default;
insert into part values (1, 'a', null);
alter table part add constraint sized not null size not valid;
--: bad
alter domain code drop constraint given;
alter table part drop constraint named, drop constraint sized;
