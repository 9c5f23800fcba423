-- names: 20250101000000 20250102000000 20250103000000 20250104000000
-- Ecto writes the row in the migration's transaction, or after a migration that has none.
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into schema_migrations values (20250102000000, now());
commit;

begin;
update customer set email = upper(email);
insert into schema_migrations values (20250103000000, now());
commit;

create index concurrently customer_email on customer (email);
alter table customer drop name;
insert into schema_migrations values (20250104000000, now());
