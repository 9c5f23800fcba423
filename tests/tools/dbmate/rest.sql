-- names: 20250101000000 20250102000000 20250103000000 20250104000000
-- dbmate writes the row in the migration's transaction, or after a migration that opts out.
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into schema_migrations values ('20250102000000');
commit;

begin;
update customer set email = upper(email);
insert into schema_migrations values ('20250103000000');
commit;

-- The file is sent as one query, which the server makes one transaction.
begin;
create index customer_email on customer (email);
alter table customer drop name;
commit;
insert into schema_migrations values ('20250104000000');
