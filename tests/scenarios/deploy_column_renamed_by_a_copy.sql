-- The column was plainly copied, so later writes to the copy go back without a flag.
--: setup
create table login (id int primary key, mail text, seen int);
insert into login values (1, 'a@example.com', 0), (2, 'b@example.com', 0), (3, 'c@example.com', 0);
--: bad
alter table login add email text;
update login set email = mail;
alter table login drop mail;
--: later
update login set email = 'new@example.com' where id = 1;
update login set email = null where id = 2;
insert into login (id, email) values (4, 'd@example.com');
--: expected
update login set mail = 'new@example.com' where id = 1;
update login set mail = null where id = 2;
insert into login (id, mail) values (4, 'd@example.com');
