-- How migration tools drop a label.
--: setup
create type state as enum ('new', 'held', 'done');
create table job (id int primary key, state state not null default 'new', tries int default 0);
insert into job values (1, 'new'), (2, 'held'), (3, 'done');
--: bad
begin;
update job set state = 'new' where state = 'held';
create type state_new as enum ('new', 'done');
alter table job alter state drop default;
alter table job alter state type state_new using state::text::state_new;
alter type state rename to state_old;
alter type state_new rename to state;
drop type state_old;
alter table job alter state set default 'new';
commit;
--: later
update job set tries = 1;
insert into job values (4, 'done');
