-- Prisma sets up an empty database and applies the first migration.
create table _prisma_migrations (id varchar(36) primary key, checksum varchar(64) not null, finished_at timestamptz,
    migration_name varchar(255) not null, logs text, rolled_back_at timestamptz,
    started_at timestamptz not null default now(), applied_steps_count int not null default 0);

insert into _prisma_migrations (id, checksum, migration_name)
    values (gen_random_uuid(), encode(sha256('create'), 'hex'), '20250101000000_create') returning id \gset
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
update _prisma_migrations set applied_steps_count = applied_steps_count + 1 where id = :'id';
update _prisma_migrations set finished_at = now() where id = :'id';
