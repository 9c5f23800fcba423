-- refused: account_email_key
--: setup
create table account (id int primary key, email text unique);
insert into account values (1, 'a@example.com');
--: bad
alter table account drop constraint account_email_key;
--: later
insert into account values (2, 'a@example.com');
