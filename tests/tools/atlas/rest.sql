-- names: 20250101000000 20250102000000 20250103000000 20250104000000
-- Atlas upserts the row before the work, after each statement and at the end, in the file's transaction if it has one.
\set revisions atlas_schema_revisions.atlas_schema_revisions
begin;
insert into :revisions
    values ('20250102000000', 'tier', 2, 0, 2, now(), 0, '', '', md5('tier'), 'null', 'Atlas CLI v1.1.0');
alter table customer add tier text;
update :revisions set applied = 1, partial_hashes = '["h1:a"]' where version = '20250102000000';
update customer set tier = 'basic';
update :revisions set applied = 2, partial_hashes = '["h1:a", "h1:b"]' where version = '20250102000000';
update :revisions set execution_time = 500000, partial_hashes = 'null' where version = '20250102000000';
commit;

begin;
insert into :revisions
    values ('20250103000000', 'shout', 2, 0, 1, now(), 0, '', '', md5('shout'), 'null', 'Atlas CLI v1.1.0');
update customer set email = upper(email);
update :revisions set applied = 1, partial_hashes = '["h1:a"]' where version = '20250103000000';
update :revisions set execution_time = 500000, partial_hashes = 'null' where version = '20250103000000';
commit;

insert into :revisions
    values ('20250104000000', 'forget', 2, 0, 2, now(), 0, '', '', md5('forget'), 'null', 'Atlas CLI v1.1.0');
create index concurrently customer_email on customer (email);
update :revisions set applied = 1, partial_hashes = '["h1:a"]' where version = '20250104000000';
alter table customer drop name;
update :revisions set applied = 2, partial_hashes = '["h1:a", "h1:b"]' where version = '20250104000000';
update :revisions set execution_time = 500000, partial_hashes = 'null' where version = '20250104000000';
