--: setup
create table shop (id int primary key);
create table sale (id serial, note text not null default 'none', shop int references shop, day int check (day > 0),
                   primary key (id, day)) partition by range (day);
create table early partition of sale for values from (0) to (10);
create table late partition of sale for values from (10) to (20) partition by list (day);
create table rest partition of late default;
create table refund (sale int, day int, foreign key (sale, day) references sale);
create index on sale (shop);
create index on sale (id);
create view daily as select day, count(*) from sale group by day;
create function same() returns trigger language plpgsql as 'begin return new; end';
create trigger same before update on sale for each row execute function same();
comment on table sale is 'sales';
grant select on sale to app;
insert into shop values (1);
insert into sale (note, shop, day) values ('a', 1, 1), ('b', 1, 2), ('c', 1, 11);
insert into refund values (1, 1);
--: bad
alter table sale drop note;
--: later
update sale set day = 12 where id = 2;
insert into sale (shop, day) values (1, 3);
--: probe
insert into sale values (default, 'd', 1, 15);
