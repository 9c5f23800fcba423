-- names: 20250101000000_create 20250102000000_tier 20250103000000_shout 20250104000000_forget
-- Prisma writes the row first and updates it twice after. From 7.4, each statement commits by itself.
insert into _prisma_migrations (id, checksum, migration_name)
    values (gen_random_uuid(), encode(sha256('tier'), 'hex'), '20250102000000_tier') returning id \gset
alter table customer add tier text;
update customer set tier = 'basic';
update _prisma_migrations set applied_steps_count = applied_steps_count + 1 where id = :'id';
update _prisma_migrations set finished_at = now() where id = :'id';

insert into _prisma_migrations (id, checksum, migration_name)
    values (gen_random_uuid(), encode(sha256('shout'), 'hex'), '20250103000000_shout') returning id \gset
update customer set email = upper(email);
update _prisma_migrations set applied_steps_count = applied_steps_count + 1 where id = :'id';
update _prisma_migrations set finished_at = now() where id = :'id';

insert into _prisma_migrations (id, checksum, migration_name)
    values (gen_random_uuid(), encode(sha256('forget'), 'hex'), '20250104000000_forget') returning id \gset
create index concurrently customer_email on customer (email);
alter table customer drop name;
update _prisma_migrations set applied_steps_count = applied_steps_count + 1 where id = :'id';
update _prisma_migrations set finished_at = now() where id = :'id';
