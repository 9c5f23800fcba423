-- Liquibase sets up an empty database and applies the first migration.
create table databasechangeloglock (id int primary key, locked boolean not null, lockgranted timestamp,
    lockedby varchar(255));
begin;
delete from databasechangeloglock;
insert into databasechangeloglock (id, locked) values (1, false);
commit;
create table databasechangelog (id varchar(255) not null, author varchar(255) not null,
    filename varchar(255) not null, dateexecuted timestamp not null, orderexecuted int not null,
    exectype varchar(10) not null, md5sum varchar(35), description varchar(255), comments varchar(255),
    tag varchar(255), liquibase varchar(20), contexts varchar(255), labels varchar(255), deployment_id varchar(10));

update databasechangeloglock set locked = true, lockgranted = now(), lockedby = 'test' where id = 1 and not locked;
select right((extract(epoch from now()) * 1000)::bigint::text, 10) as deployment \gset
begin;
create table customer (id int primary key, name text, email text, visits int not null default 0);
insert into customer values (1, 'Ann', 'ann@example.com'), (2, 'Bob', 'bob@example.com'), (3, 'Cy', 'cy@example.com');
commit;
insert into databasechangelog
    select 'create', 'test', 'changelog.sql', now(), coalesce(max(orderexecuted), 0) + 1, 'EXECUTED',
    '9:' || md5('create'), 'sql', '', null, '5.0.1', null, null, :'deployment' from databasechangelog;
update databasechangeloglock set locked = false, lockgranted = null, lockedby = null where id = 1;
