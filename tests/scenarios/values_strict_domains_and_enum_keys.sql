--: setup
create type mood as enum ('ok', 'bad');
create domain feeling as mood not null;
create domain amount as numeric(6, 2) not null check (value >= 0);
create table entry (m feeling unique, a amount, b amount, x xml, c "char", r regclass, v varchar(3));
create table nothing ();
insert into entry values ('ok', 1, 2, 'a<b/>', 'x', 'entry', ''), ('bad', 3, 4, null, null, null, ' ');
insert into nothing default values;
--: bad
begin;
update entry set a = 0 where b = 2;
delete from entry where b = 4;
delete from nothing;
commit;
--: later
update entry set b = 9 where b = 2;
