--: setup
create table owner (id int primary key);
create table event (id serial, region text, day int, owner int references owner, check (day >= 0), primary key (id, region, day)) partition by list (region);
create table event_eu partition of event for values in ('eu') partition by range (day);
create table event_eu_1 partition of event_eu for values from (0) to (10);
create table event_eu_rest partition of event_eu default;
create table event_us (owner int, day int not null, region text not null, id int not null, constraint event_day_check check (day >= 0));
alter table event attach partition event_us for values in ('us');
create index on event (day);
create index only_us on event_us (owner);
create function noop() returns trigger language plpgsql as $$ begin return new; end $$;
create trigger noop after insert on event for each row execute function noop();
insert into owner values (1);
insert into event (region, day, owner) values ('eu', 1, 1), ('eu', 50, null), ('us', 2, 1);
--: bad
drop table event;
--: probe
insert into event (region, day) values ('us', 3);
