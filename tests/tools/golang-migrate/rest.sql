-- names: 20250101000000 20250102000000 20250103000000 20250104000000
-- golang-migrate replaces its only row before and after each file, which is one query and so one transaction.
begin;
truncate schema_migrations;
insert into schema_migrations values (20250102000000, true);
commit;
begin;
alter table customer add tier text;
update customer set tier = 'basic';
commit;
begin;
truncate schema_migrations;
insert into schema_migrations values (20250102000000, false);
commit;

begin;
truncate schema_migrations;
insert into schema_migrations values (20250103000000, true);
commit;
begin;
update customer set email = upper(email);
commit;
begin;
truncate schema_migrations;
insert into schema_migrations values (20250103000000, false);
commit;

begin;
truncate schema_migrations;
insert into schema_migrations values (20250104000000, true);
commit;
begin;
create index customer_email on customer (email);
alter table customer drop name;
commit;
begin;
truncate schema_migrations;
insert into schema_migrations values (20250104000000, false);
commit;
