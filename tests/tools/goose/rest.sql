-- names: 20250101000000 20250102000000 20250103000000 20250104000000
-- goose writes the row in the migration's transaction, or after a migration that has none.
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into goose_db_version (version_id, is_applied) values (20250102000000, true);
commit;

begin;
update customer set email = upper(email);
insert into goose_db_version (version_id, is_applied) values (20250103000000, true);
commit;

create index concurrently customer_email on customer (email);
alter table customer drop name;
insert into goose_db_version (version_id, is_applied) values (20250104000000, true);
