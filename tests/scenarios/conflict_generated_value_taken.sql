-- refused: login_folded_key
--: setup
create table login (id int primary key, email text, folded text generated always as (lower(email)) stored unique);
insert into login values (1, 'Al');
--: bad
update login set email = 'x';
--: later
insert into login values (2, 'AL');
