-- The server moves no row between partitions, through the top table, when a foreign key refers to one in between.
-- postgres: 15
--: setup
create table shelf (no int primary key, label text) partition by list (no);
create table shelf_low partition of shelf for values in (1, 2) partition by list (no);
create table shelf_1 partition of shelf_low for values in (1);
create table shelf_2 partition of shelf_low for values in (2);
create table box (shelf int references shelf_low on update cascade);
insert into shelf values (2, 'tea');
insert into box values (2);
--: bad
update shelf_low set no = 1;
--: later
update shelf set label = 'jam';
