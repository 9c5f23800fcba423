-- names: Create1735689600000 Tier1735776000000 Shout1735862400000 Forget1735948800000
-- TypeORM applies all that are pending in one transaction, and by default lets none opt out.
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into migrations (timestamp, name) values (1735776000000, 'Tier1735776000000');

update customer set email = upper(email);
insert into migrations (timestamp, name) values (1735862400000, 'Shout1735862400000');

create index customer_email on customer (email);
alter table customer drop name;
insert into migrations (timestamp, name) values (1735948800000, 'Forget1735948800000');
commit;
