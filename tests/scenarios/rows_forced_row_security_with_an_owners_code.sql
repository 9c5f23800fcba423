-- The owner cannot see the rows, and the superuser must not run the owner's CHECK.
-- refused: create role app_repair login bypassrls in role app
--: setup
create function positive(n int) returns bool language sql immutable as 'select n > 0';
create function valid(n int) returns bool language plpgsql immutable as 'begin return positive(n); end';
create table item (id int primary key, n int check (valid(n)));
alter table item owner to app, enable row level security, force row level security;
insert into item values (1, 1);
--: bad
delete from item;
