-- EF Core 10 sets up an empty database and applies the first migration.
create table if not exists "__EFMigrationsHistory" ("MigrationId" varchar(150) primary key,
    "ProductVersion" varchar(32) not null);

begin;
lock table "__EFMigrationsHistory" in access exclusive mode;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into "__EFMigrationsHistory" values ('20250101000000_Create', '10.0.1');
commit;
