-- Atlas sets up an empty database and applies the first migration.
create schema atlas_schema_revisions;
create table atlas_schema_revisions.atlas_schema_revisions (version varchar primary key, description varchar not null,
    type bigint not null default 2, applied bigint not null default 0, total bigint not null default 0,
    executed_at timestamptz not null, execution_time bigint not null, error text, error_stmt text,
    hash varchar not null, partial_hashes jsonb, operator_version varchar not null);

\set revisions atlas_schema_revisions.atlas_schema_revisions
begin;
insert into :revisions
    values ('20250101000000', 'create', 2, 0, 2, now(), 0, '', '', md5('create'), 'null', 'Atlas CLI v1.1.0');
create table customer (id int primary key, name text, email text, visits int not null default 0);
update :revisions set applied = 1, partial_hashes = '["h1:a"]' where version = '20250101000000';
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
update :revisions set applied = 2, partial_hashes = '["h1:a", "h1:b"]' where version = '20250101000000';
update :revisions set execution_time = 500000, partial_hashes = 'null' where version = '20250101000000';
commit;
