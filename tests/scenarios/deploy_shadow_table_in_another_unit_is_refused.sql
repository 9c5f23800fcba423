-- refused: later_data
--: setup
create table toll (id int primary key, price int);
insert into toll values (1, 3);
--: bad
create table toll_new (like toll including all);
insert into toll_new select id, price * 100 from toll;
begin; alter table toll rename to toll_old; alter table toll_new rename to toll; commit;
--: later
insert into toll values (2, 400);
