create index concurrently customer_email on customer (email);
alter table customer drop name;
