-- sqlx sets up an empty database and applies the first migration.
create table if not exists _sqlx_migrations (version bigint primary key, description text not null,
    installed_on timestamptz not null default now(), success boolean not null, checksum bytea not null,
    execution_time bigint not null);

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into _sqlx_migrations values (20250101000000, 'create', default, true, sha384('create'), -1);
commit;
update _sqlx_migrations set execution_time = 1500000 where version = 20250101000000;
