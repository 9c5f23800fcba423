-- refused: login_live
--: setup
create table login (id int primary key, email text, gone bool);
create unique index login_live on login (lower(email)) where not gone;
insert into login values (1, 'Al', false);
--: bad
update login set gone = true;
--: later
insert into login values (2, 'AL', false);
