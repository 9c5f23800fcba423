-- The partitioned copy left older rows out, and a later update moves a row.
-- redo: no
--: setup
create table visit (id int primary key, day date not null, page text, agent text);
insert into visit values (1, '2023-05-01', 'a', 'x'), (2, '2024-05-01', 'b', 'y');
--: bad
create table visit_p (id int, day date not null, page text, primary key (id, day)) partition by range (day);
create table visit_2024 partition of visit_p for values from ('2024-01-01') to ('2025-01-01');
create table visit_2025 partition of visit_p for values from ('2025-01-01') to ('2026-01-01');
insert into visit_p select id, day, page from visit where day >= '2024-01-01';
begin; drop table visit; alter table visit_p rename to visit; commit;
--: later
update visit set day = '2025-05-01' where id = 2;
insert into visit values (3, '2025-06-01', 'c');
