--: setup
create type size as enum ('s', 'm');
create table item (id int primary key, cents int, size size);
insert into item values (1, 199, 's'), (2, 50, 'm');
--: bad
update item set cents = 0;
delete from item where id = 1;
--: later
alter type size add value 'l';
alter table item rename cents to tmp;
alter table item rename size to cents;
alter table item rename tmp to size;
alter table item add tags text[] default '{a,"b c"}', add at date default '2020-02-01';
vacuum full item;
update item set cents = 'l' where id = 2;
