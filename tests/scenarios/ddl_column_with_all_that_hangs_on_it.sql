--: setup
create table tenant (id int primary key);
create table doc (id int primary key, tenant int not null default 1 references tenant, code text collate "POSIX" unique, hits int default 0,
                  shout text generated always as (upper(code)) stored, check (code <> '' or tenant = 1));
create index doc_lower on doc (lower(code)) where tenant > 0;
create statistics doc_stats on tenant, code from doc;
create view codes as select id, code from doc;
create view more_codes with (security_barrier) as select code from codes;
create materialized view tallies as select tenant, count(*) from doc group by 1;
create unique index on tallies (tenant);
create function noop() returns trigger language plpgsql as $$ begin return new; end $$;
create trigger on_code before update of code on doc for each row execute function noop();
alter table doc enable row level security;
create policy own on doc to app using (tenant = 1) with check (code is not null);
alter table doc alter code set statistics 50, alter code set storage external;
comment on column doc.code is 'it''s a \ code';
comment on view codes is 'codes';
comment on index doc_lower is 'fast';
grant select (code), update (code) on doc to app;
grant select on codes to app with grant option;
alter view more_codes owner to app;
insert into tenant values (1), (2);
insert into doc (id, tenant, code) values (1, 1, 'a'), (2, 2, e'tab\there'), (3, 2, null);
--: bad
alter table doc drop code cascade, drop tenant cascade;
--: later
update doc set hits = hits + 1;
delete from doc where id = 3;
insert into doc (id) values (4);
