--: setup
create table parcel (id int primary key, sender text, weight int not null default 1 check (weight > 0), code serial unique,
                     doubled int generated always as (weight * 2) stored);
create table scan (code int references parcel (code));
create view heavy as select id, weight from parcel where weight > 5;
create index on parcel (weight) where weight > 1;
comment on column parcel.weight is 'grams';
grant select (weight) on parcel to app;
insert into parcel (id, sender, weight) values (1, 'a', 7), (2, 'b', 3);
insert into scan values (1);
--: bad
alter table parcel drop sender;
--: later
update parcel set weight = 9 where id = 2;
--: probe
insert into parcel values (3, 'c', 4);
