-- names: 1 2 3 4
-- Flyway commits the row after the work. It does so on a second connection, which the journal cannot tell from the first.
begin;
alter table customer add tier text;
update customer set tier = 'basic';
commit;
insert into flyway_schema_history
    select coalesce(max(installed_rank), 0) + 1, '2', 'tier', 'SQL', 'V2__tier.sql', 1002, user, now(), 5,
    true from flyway_schema_history;

begin;
update customer set email = upper(email);
commit;
insert into flyway_schema_history
    select coalesce(max(installed_rank), 0) + 1, '3', 'shout', 'SQL', 'V3__shout.sql', 1003, user, now(), 5,
    true from flyway_schema_history;

create index customer_email on customer (email);
alter table customer drop name;
insert into flyway_schema_history
    select coalesce(max(installed_rank), 0) + 1, '4', 'forget', 'SQL', 'V4__forget.sql', 1004, user, now(), 5,
    true from flyway_schema_history;
