-- names: 20250101000000_create.js 20250102000000_tier.js 20250103000000_shout.js 20250104000000_forget.js
-- Knex gives up its one transaction for the batch, since the last migration opts out, and writes each row after.
update knex_migrations_lock set is_locked = 1 where is_locked = 0;
select coalesce(max(batch), 0) + 1 as batch from knex_migrations \gset
begin;
alter table customer add tier text;
update customer set tier = 'basic';
commit;
insert into knex_migrations (name, batch, migration_time) values ('20250102000000_tier.js', :batch, now());

begin;
update customer set email = upper(email);
commit;
insert into knex_migrations (name, batch, migration_time) values ('20250103000000_shout.js', :batch, now());

create index concurrently customer_email on customer (email);
alter table customer drop name;
insert into knex_migrations (name, batch, migration_time) values ('20250104000000_forget.js', :batch, now());
update knex_migrations_lock set is_locked = 0;
