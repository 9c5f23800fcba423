-- A later sum holds the difference that is left out.
-- undo: no
-- doubt: --delta
--: setup
create table page (id int primary key, views int);
insert into page values (1, 5), (2, 5);
--: bad
update page set views = views * 100;
--: later
update page set views = views + 1 where id = 1;
--: expected
update page set views = 501 where id = 1;
