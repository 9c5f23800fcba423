-- One later row may have taken the bad default. The other shows that a value of its own is no doubt.
-- doubt: such as id=1)
--: setup
create table account (id int primary key, quota int default 10);
--: bad
alter table account alter quota set default 0;
--: later
insert into account (id) values (1);
insert into account values (2, 50);
--: expected
insert into account values (1, 0), (2, 50);
