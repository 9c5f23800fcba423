--: setup
create table item (id int primary key, flag bool, at timestamptz, code char(4), doc json, ratio float8, name text, n int);
create table part (id int primary key, item int references item);
create index on item (name);
insert into item values (1, true, '2026-03-01 12:34:56.789+00', 'ab', '{"b": 1,  "a": 2}', 0.1234567890123, 'a long name'),
                        (2, null, null, null, null, null, null);
insert into part values (1, 1);
--: bad
alter table item alter flag type text, alter at type date, alter code type text, alter doc type jsonb, alter ratio type real,
                 alter name type varchar(3) using name::varchar(3), alter id type bigint;
--: later
update item set n = 1;
insert into item values (3, 'false', '2026-04-01', 'wxyz', '{}', 0.5, 'abc');
