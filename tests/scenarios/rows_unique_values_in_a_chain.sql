-- Each row needs the value of the next, which an order of updates can give it.
--: setup
create table step (id int primary key, pos int unique);
insert into step select g, g from generate_series(1, 4) g;
--: bad
update step set pos = 0 where id = 1;
update step set pos = 1 where id = 2;
update step set pos = 2 where id = 3;
