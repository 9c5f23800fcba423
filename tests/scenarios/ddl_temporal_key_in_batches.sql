-- postgres: 18
-- undo: --batch-rows 1
--: setup
create extension btree_gist;
create table rate (id int, code text, during daterange, price int,
                   primary key (id, during without overlaps), unique (code, during without overlaps));
insert into rate values (1, 'a', '[2024-01-01,2024-06-01)', 5), (1, 'a', '[2024-06-01,2025-01-01)', 6);
--: bad
alter table rate drop constraint rate_pkey, drop constraint rate_code_during_key;
update rate set price = 0;
--: later
insert into rate values (2, 'b', '[2024-01-01,2024-02-01)', 7);
