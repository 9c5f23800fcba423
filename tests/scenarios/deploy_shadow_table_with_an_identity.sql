-- The original's sequence gets past the keys of later rows that are gone again.
-- redo: no
--: setup
create table ticket (id int generated always as identity primary key, title text);
insert into ticket (title) values ('a'), ('b');
--: bad
create table ticket_new (like ticket including all);
insert into ticket_new overriding system value table ticket;
select setval('ticket_new_id_seq', 2);
begin; alter table ticket rename to ticket_old; alter table ticket_new rename to ticket; commit;
--: later
insert into ticket (title) values ('c'), ('d'), ('e');
delete from ticket where id > 3;
--: probe
insert into ticket (title) values ('f');
