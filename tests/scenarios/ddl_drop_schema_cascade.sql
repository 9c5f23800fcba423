--: setup
create schema "Shop" authorization app;
create type "Shop".state as enum ('new', 'paid');
create domain "Shop".cents as int not null default 0 check (value >= 0);
create type "Shop".pair as (a int, b text);
create type "Shop".span as range (subtype = float8);
create sequence "Shop".tickets start 100 increment 5;
create function "Shop".twice(n int) returns int language sql immutable as 'select n * 2';
create procedure "Shop".tidy(s "Shop".state) language sql as 'select 1';
create table "Shop"."Order" (id int generated always as identity primary key, state "Shop".state default 'new', total "Shop".cents,
  pair "Shop".pair, span "Shop".span, ticket bigint default nextval('"Shop".tickets'), twice int generated always as ("Shop".twice(id)) stored);
create table "Shop".line (id serial primary key, "order" int references "Shop"."Order" on delete cascade deferrable, during int4range,
  exclude using gist (during with &&)) with (fillfactor = 70);
create table public.outside (id int primary key, "order" int references "Shop"."Order", state "Shop".state, note text);
create view public.open_orders as select id from "Shop"."Order" where state = 'new';
create rule keep as on delete to public.open_orders do instead nothing;
comment on schema "Shop" is 'the shop';
comment on function "Shop".twice is 'doubles';
revoke execute on function "Shop".twice from public;
grant usage on sequence "Shop".tickets to app;
insert into "Shop"."Order" (total, pair, span) values (5, (1, 'x y'), '[1.5,2)'), (7, null, null);
insert into "Shop".line ("order", during) values (1, '[1,3)'), (2, '[3,4)');
insert into outside values (1, 1, 'paid', 'a');
--: bad
drop schema "Shop" cascade;
--: later
update outside set note = 'b';
--: probe
insert into "Shop"."Order" default values;
insert into "Shop".line default values;
