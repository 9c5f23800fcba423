-- TypeORM sets up an empty database and applies the first migration.
create table migrations (id serial primary key, timestamp bigint not null, name varchar not null);

begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into migrations (timestamp, name) values (1735689600000, 'Create1735689600000');
commit;
