--: setup
create function positive(n int) returns bool language sql immutable as 'select n > 0';
create function valid(n int) returns bool language plpgsql immutable as 'begin return positive(n); end';
create table item (id int primary key, n int check (valid(n)));
create table note (id int primary key);
alter table item owner to app, enable row level security;
alter table note owner to app, enable row level security, force row level security;
insert into item values (1, 1);
insert into note values (1);
--: bad
delete from item;
delete from note;
