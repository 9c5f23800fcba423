-- undo: --batch-rows 3 --columns-last
--: setup
create table tenant (id int primary key);
create table doc (id int primary key, tenant int not null default 1 references tenant, code text unique check (code <> ''), n int);
create index on doc (tenant);
create table gone (id int primary key, doc int references doc);
insert into tenant values (1), (2);
insert into doc select n, 1 + n % 2, 'c' || n from generate_series(1, 10) n;
insert into gone select n, n from generate_series(1, 5) n;
--: bad
alter table doc drop tenant, drop code;
drop table gone;
--: later
update doc set n = 1 where id < 4;
insert into doc (id) values (11);
