-- names: create tier shout forget
-- Liquibase commits each changeset and then its row, between two updates of its lock.
update databasechangeloglock set locked = true, lockgranted = now(), lockedby = 'test' where id = 1 and not locked;
select right((extract(epoch from now()) * 1000)::bigint::text, 10) as deployment \gset
begin;
alter table customer add tier text;
update customer set tier = 'basic';
commit;
insert into databasechangelog
    select 'tier', 'test', 'changelog.sql', now(), coalesce(max(orderexecuted), 0) + 1, 'EXECUTED',
    '9:' || md5('tier'), 'sql', '', null, '5.0.1', null, null, :'deployment' from databasechangelog;

begin;
update customer set email = upper(email);
commit;
insert into databasechangelog
    select 'shout', 'test', 'changelog.sql', now(), coalesce(max(orderexecuted), 0) + 1, 'EXECUTED',
    '9:' || md5('shout'), 'sql', '', null, '5.0.1', null, null, :'deployment' from databasechangelog;

create index concurrently customer_email on customer (email);
alter table customer drop name;
insert into databasechangelog
    select 'forget', 'test', 'changelog.sql', now(), coalesce(max(orderexecuted), 0) + 1, 'EXECUTED',
    '9:' || md5('forget'), 'sql', '', null, '5.0.1', null, null, :'deployment' from databasechangelog;
update databasechangeloglock set locked = false, lockgranted = null, lockedby = null where id = 1;
