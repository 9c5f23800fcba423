-- names: 2025_01_01_000000_create 2025_01_02_000000_tier 2025_01_03_000000_shout 2025_01_04_000000_forget
-- Laravel writes each row after the work has committed.
select coalesce(max(batch), 0) + 1 as batch from migrations \gset
begin;
alter table customer add tier text;
update customer set tier = 'basic';
commit;
insert into migrations (migration, batch) values ('2025_01_02_000000_tier', :batch);

begin;
update customer set email = upper(email);
commit;
insert into migrations (migration, batch) values ('2025_01_03_000000_shout', :batch);

create index concurrently customer_email on customer (email);
alter table customer drop name;
insert into migrations (migration, batch) values ('2025_01_04_000000_forget', :batch);
