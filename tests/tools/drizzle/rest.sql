-- names: 1735689600000 1735776000000 1735862400000 1735948800000
-- Drizzle applies all that are pending in one transaction. Its rows have no name, only the time when the file was made.
begin;
alter table customer add tier text;
update customer set tier = 'basic';
insert into drizzle.__drizzle_migrations (hash, created_at) values (encode(sha256('tier'), 'hex'), 1735776000000);

update customer set email = upper(email);
insert into drizzle.__drizzle_migrations (hash, created_at) values (encode(sha256('shout'), 'hex'), 1735862400000);

create index customer_email on customer (email);
alter table customer drop name;
insert into drizzle.__drizzle_migrations (hash, created_at) values (encode(sha256('forget'), 'hex'), 1735948800000);
commit;
