-- names: 20250101000000 20250102000000 20250103000000 20250104000000
-- sqlx writes the row in the migration's transaction, or after a migration that opts out, and then updates it.
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into _sqlx_migrations values (20250102000000, 'tier', default, true, sha384('tier'), -1);
commit;
update _sqlx_migrations set execution_time = 1500000 where version = 20250102000000;

begin;
update customer set email = upper(email);
insert into _sqlx_migrations values (20250103000000, 'shout', default, true, sha384('shout'), -1);
commit;
update _sqlx_migrations set execution_time = 1500000 where version = 20250103000000;

-- The file is sent as one query, which the server makes one transaction.
begin;
create index customer_email on customer (email);
alter table customer drop name;
commit;
insert into _sqlx_migrations values (20250104000000, 'forget', default, true, sha384('forget'), -1);
update _sqlx_migrations set execution_time = 1500000 where version = 20250104000000;
