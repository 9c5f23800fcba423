-- Flyway sets up an empty database and applies the first migration.
begin;
create table flyway_schema_history (installed_rank int not null, version varchar(50),
    description varchar(200) not null, type varchar(20) not null, script varchar(1000) not null, checksum int,
    installed_by varchar(100) not null, installed_on timestamp not null default now(), execution_time int not null,
    success boolean not null);
alter table flyway_schema_history add constraint flyway_schema_history_pk primary key (installed_rank);
create index flyway_schema_history_s_idx on flyway_schema_history (success);
commit;

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
commit;
insert into flyway_schema_history
    select coalesce(max(installed_rank), 0) + 1, '1', 'create', 'SQL', 'V1__create.sql', 1001, user, now(), 5,
    true from flyway_schema_history;
