-- names: 2025-01-01-create 2025-01-02-tier 2025-01-03-shout 2025-01-04-forget
-- Kysely applies all that are pending in one transaction.
\set iso 'to_char(clock_timestamp() at time zone ''UTC'', ''YYYY-MM-DD"T"HH24:MI:SS.MS"Z"'')'
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into kysely_migration values ('2025-01-02-tier', :iso);

update customer set email = upper(email);
insert into kysely_migration values ('2025-01-03-shout', :iso);

create index customer_email on customer (email);
alter table customer drop name;
insert into kysely_migration values ('2025-01-04-forget', :iso);
commit;
