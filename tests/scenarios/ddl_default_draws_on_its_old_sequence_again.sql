--: setup
create table item (id serial primary key, n int);
insert into item (n) values (1), (2);
--: bad
create sequence other start 3;
alter table item alter id set default nextval('other');
--: later
insert into item (n) values (3);
--: probe
insert into item (n) values (4);
