-- Only what later work wrote is saved, as it is by now, and under the key that its row gets back.
-- undo: --save-later "Kept"
--: setup
create table item (id int primary key, title text);
insert into item values (1, 'a'), (2, 'b'), (3, 'c');
--: bad
create type mood as enum ('glad', 'sad');
create table vote (id int primary key, item int references item, mood mood);
alter table item add rank numeric(4, 1) default 1;
update item set id = id + 10, rank = 2;
insert into vote values (1, 11, 'glad');
--: later
insert into vote values (2, null, 'glad'), (3, null, 'glad');
update vote set mood = 'sad' where id = 2;
delete from vote where id = 3;
update item set rank = 4 where id in (12, 13);
update item set rank = 4.5, title = 'B' where id = 12;
delete from item where id = 13;
--: expected
update item set title = 'B' where id = 2;
delete from item where id = 3;
reset role;
create schema kept;
create table kept.item as select 2 id, 4.5::numeric(4, 1) rank;
create table kept.vote as select 2 id, null::int item, 'sad' mood;
