-- names: 20250101000000-create.js 20250102000000-tier.js 20250103000000-shout.js 20250104000000-forget.js
-- Sequelize opens no transaction, and writes each row after the work.
alter table customer add tier text;
update customer set tier = 'basic';
insert into "SequelizeMeta" values ('20250102000000-tier.js');

update customer set email = upper(email);
insert into "SequelizeMeta" values ('20250103000000-shout.js');

create index concurrently customer_email on customer (email);
alter table customer drop name;
insert into "SequelizeMeta" values ('20250104000000-forget.js');
