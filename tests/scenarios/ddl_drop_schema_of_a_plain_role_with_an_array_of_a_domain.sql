-- The owner's statements need the schema's rights, and the domain its constraint before the table is there.
--: setup
create schema shop authorization app;
create schema lent;
grant usage, create on schema lent to app;
set role app;
create domain shop.email as text check (value like '%@%');
create function lent.fits(n int) returns bool language sql immutable security definer return n > 0 and current_user = 'app';
create table shop.customer (id int primary key check (lent.fits(id)), copies shop.email[]);
create table lent.note (id int check (lent.fits(id)));
insert into shop.customer values (1, '{a@b}');
insert into lent.note values (1);
--: bad
drop schema shop, lent cascade;
