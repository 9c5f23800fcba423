-- MikroORM sets up an empty database and applies the first migration.
create table mikro_orm_migrations (id serial primary key, name varchar(255),
    executed_at timestamptz(6) default current_timestamp(6));

begin;
savepoint create_step;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
insert into mikro_orm_migrations (name) values ('Migration20250101000000_create');
release savepoint create_step;
commit;
