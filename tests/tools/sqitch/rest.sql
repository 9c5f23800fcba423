-- names: create tier shout forget
-- Sqitch runs each script in a psql of its own, and then commits a change and an event on its own connection.
\set who '''Test'', ''test@example.com'''
\connect
begin;
alter table customer add tier text;
update customer set tier = 'basic';
commit;
\connect
begin;
lock table sqitch.changes in exclusive mode;
insert into sqitch.changes values (md5('tier'), md5('tier.sql'), 'tier', 'shop', '', default, :who, '2025-01-02', :who);
insert into sqitch.events
    values ('deploy', md5('tier'), 'tier', 'shop', '', '{}', '{}', '{}', default, :who, '2025-01-02', :who);
commit;

\connect
begin;
update customer set email = upper(email);
commit;
\connect
begin;
lock table sqitch.changes in exclusive mode;
insert into sqitch.changes
    values (md5('shout'), md5('shout.sql'), 'shout', 'shop', '', default, :who, '2025-01-03', :who);
insert into sqitch.events
    values ('deploy', md5('shout'), 'shout', 'shop', '', '{}', '{}', '{}', default, :who, '2025-01-03', :who);
commit;

\connect
create index concurrently customer_email on customer (email);
alter table customer drop name;
\connect
begin;
lock table sqitch.changes in exclusive mode;
insert into sqitch.changes
    values (md5('forget'), md5('forget.sql'), 'forget', 'shop', '', default, :who, '2025-01-04', :who);
insert into sqitch.events
    values ('deploy', md5('forget'), 'forget', 'shop', '', '{}', '{}', '{}', default, :who, '2025-01-04', :who);
commit;
