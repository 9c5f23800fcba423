-- Without the bad insert, the later delete would have taken the copy that was there before.
--: setup
create table hit (page text, n int);
insert into hit values ('home', 0), ('faq', 0);
--: bad
insert into hit values ('home', 0), ('faq', 0);
--: later
delete from hit where ctid = (select max(ctid) from hit where page = 'home');
update hit set n = 1 where ctid = (select max(ctid) from hit where page = 'faq');
