-- names: 1735689600000_create 1735776000000_tier 1735862400000_shout 1735948800000_forget
-- node-pg-migrate applies all that are pending in one transaction, which it breaks for a migration that opts out.
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into pgmigrations (name, run_on) values ('1735776000000_tier', now());

update customer set email = upper(email);
insert into pgmigrations (name, run_on) values ('1735862400000_shout', now());

commit;
create index concurrently customer_email on customer (email);
alter table customer drop name;
insert into pgmigrations (name, run_on) values ('1735948800000_forget', now());
begin;
commit;
