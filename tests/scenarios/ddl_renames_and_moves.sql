-- Names were traded, so later writes may have meant the other table or column.
-- doubt: by a name that is another's
--: setup
create schema a;
create schema b;
create type a.size as enum ('s', 'm');
create table a.one (id serial primary key, x int check (x > 0), y int, size a.size default 's');
create table a.two (id int primary key, one int references a.one);
create index by_x on a.one (x);
create view a.seen as select x, y from a.one;
create function a.f(a.size) returns int language sql as 'select 1';
insert into a.one (x, y) values (1, 10), (2, 20);
insert into a.two values (1, 1);
--: bad
begin;
alter table a.one rename x to t;
alter table a.one rename y to x;
alter table a.one rename t to y;
alter table a.one rename to three;
alter table a.two rename to one;
alter table a.three rename to two;
alter table a.two set schema b;
alter index b.by_x rename to by_y;
alter table b.two rename constraint one_x_check to checked;
alter sequence b.one_id_seq rename to ids;
alter type a.size rename value 's' to 'small';
alter type a.size rename to girth;
alter function a.f rename to g;
alter view a.seen rename to unseen;
alter schema a rename to c;
commit;
--: later
insert into b.two (y, x, size) values (3, 30, 'small');
update c.one set one = 3;
--: expected
insert into a.one (x, y, size) values (3, 30, 's');
update a.two set one = 3;
