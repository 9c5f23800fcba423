-- A later migration fills a new column from a damaged one.
-- doubt: filled with damaged values
--: setup
create table person (id int primary key, mail text);
insert into person values (1, 'a@example.com');
--: bad
update person set mail = 'none';
--: later
alter table person add email text;
update person set email = mail;
--: expected
alter table person add email text;
update person set email = 'none';
