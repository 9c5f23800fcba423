-- names: 20250101000000_Create 20250102000000_Tier 20250103000000_Shout 20250104000000_Forget
-- EF Core 10 writes the row in the migration's transaction, or after if any command suppresses the transaction.
begin;
lock table "__EFMigrationsHistory" in access exclusive mode;
alter table customer add tier text;
update customer set tier = 'basic';
insert into "__EFMigrationsHistory" values ('20250102000000_Tier', '10.0.1');
commit;

begin;
lock table "__EFMigrationsHistory" in access exclusive mode;
update customer set email = upper(email);
insert into "__EFMigrationsHistory" values ('20250103000000_Shout', '10.0.1');
commit;

create index concurrently customer_email on customer (email);
begin;
lock table "__EFMigrationsHistory" in access exclusive mode;
alter table customer drop name;
commit;
insert into "__EFMigrationsHistory" values ('20250104000000_Forget', '10.0.1');
