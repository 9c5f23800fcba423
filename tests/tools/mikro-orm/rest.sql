-- names: Migration20250101000000_create Migration20250102000000_tier Migration20250103000000_shout Migration20250104000000_forget
-- MikroORM applies all that are pending in one transaction, each under a savepoint.
begin;
savepoint tier_step;
alter table customer add tier text;
update customer set tier = 'basic';
insert into mikro_orm_migrations (name) values ('Migration20250102000000_tier');
release savepoint tier_step;

savepoint shout_step;
update customer set email = upper(email);
insert into mikro_orm_migrations (name) values ('Migration20250103000000_shout');
release savepoint shout_step;

savepoint forget_step;
create index customer_email on customer (email);
alter table customer drop name;
insert into mikro_orm_migrations (name) values ('Migration20250104000000_forget');
release savepoint forget_step;
commit;
