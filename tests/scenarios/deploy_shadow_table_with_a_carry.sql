-- undo: --carry "toll.price=price / 100"
--: setup
create table toll (id int primary key, price int, road text);
insert into toll values (1, 3, 'a'), (2, 4, 'b');
--: bad
create table toll_new (like toll including all);
insert into toll_new select id, price * 100, road from toll;
begin; alter table toll rename to toll_old; alter table toll_new rename to toll; commit;
drop table toll_old;
--: later
insert into toll values (3, 700, 'c');
update toll set price = 500 where id = 1;
update toll set road = 'B' where id = 2;
--: expected
insert into toll values (3, 7, 'c');
update toll set price = 5 where id = 1;
update toll set road = 'B' where id = 2;
