create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
