-- Later writes went to a schema under the name of another.
-- doubt: by a name that is another's
--: setup
create schema blue; create schema green;
create table blue.t (id int primary key, v text); create table green.t (id int primary key, v text);
insert into blue.t values (1,'b'); insert into green.t values (1,'g');
--: bad
begin; alter schema blue rename to x; alter schema green rename to blue; alter schema x rename to green; commit;
--: later
insert into blue.t values (2,'later');
update blue.t set v='upd' where id=1;
--: expected
insert into green.t values (2, 'later');
update green.t set v = 'upd' where id = 1;
