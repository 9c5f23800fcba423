--: setup
create table item (id int primary key, code text not null, n int);
insert into item values (1, 'a'), (2, 'b'), (3, 'b');
--: bad
begin;
delete from item where id = 3;
alter table item drop constraint item_pkey;
alter table item add primary key (code);
commit;
--: later
update item set n = 1 where id = 1;
