--: setup
create table item (id int primary key, secret text);
create sequence numbers;
create function f() returns int language sql as 'select 1';
create table other (id int);
grant select, update on item to app;
--: bad
revoke all on all tables in schema public from app;
grant all on item to public;
grant usage on numbers to app;
revoke all on function f from public;
grant select (secret) on item to app;
grant create on schema public to app;
--: later
grant delete on item to app;
grant select on other to app;
