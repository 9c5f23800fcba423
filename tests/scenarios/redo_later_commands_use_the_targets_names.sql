-- undo: no
--: setup
create table item (id int primary key, cents int);
insert into item values (1, 250);
--: bad
alter table item rename cents to amount;
alter table item rename to thing;
--: later
alter table thing alter amount type numeric using amount / 100.0;
alter table thing add constraint positive check (amount > 0), add seen timestamptz default '2026-01-01 00:00+00';
create view dear as select id from thing where amount > 2;
insert into thing values (2, 3);
--: expected
alter table item alter cents type numeric using cents / 100.0;
alter table item add constraint positive check (cents > 0), add seen timestamptz default '2026-01-01 00:00+00';
create view dear as select id from item where cents > 2;
insert into item values (2, 3);
