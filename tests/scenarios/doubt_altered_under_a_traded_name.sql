-- A later command went to a table under the name of another.
-- doubt: by a name that is another's
--: setup
create table plan (cents int);
create table plan_next (cents int);
--: bad
alter table plan rename to spare;
alter table plan_next rename to plan;
alter table spare rename to plan_next;
--: later
alter table plan add note text;
--: expected
alter table plan_next add note text;
