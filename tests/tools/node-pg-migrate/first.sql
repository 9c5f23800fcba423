-- node-pg-migrate sets up an empty database and applies the first migration.
create table pgmigrations (id serial primary key, name varchar(255) not null, run_on timestamp not null);

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into pgmigrations (name, run_on) values ('1735689600000_create', now());
commit;
