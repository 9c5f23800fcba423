-- no-transaction
-- The file is sent as one query, in which an index cannot be built concurrently.
create index customer_email on customer (email);
alter table customer drop name;
