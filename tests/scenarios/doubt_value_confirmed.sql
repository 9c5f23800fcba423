-- Someone later locked an account that the bad work had locked already.
-- doubt: without a change
-- redo: no
--: setup
create table account (id int primary key, is_locked bool);
insert into account values (1, false), (2, false);
--: bad
update account set is_locked = true;
--: later
update account set is_locked = true where id = 2;
