-- Which of the two came back cannot be known.
-- refused: hit
--: setup
create table hit (page text);
insert into hit values ('a'), ('b');
--: bad
update hit set page = 'x';
--: later
delete from hit where ctid = (select min(ctid) from hit);
