-- refused: --fill
--: setup
create table customer (id int primary key, region text not null);
insert into customer values (1, 'US');
--: bad
alter table customer drop region;
--: later
insert into customer values (2);
