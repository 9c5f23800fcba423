-- A later row was written with a label's name while another label had it.
-- doubt: by a name that is another's
-- redo: no
--: setup
create type light as enum ('red', 'green');
create table signal (id int primary key, shows light);
--: bad
alter type light rename value 'red' to 'amber';
alter type light rename value 'green' to 'red';
--: later
insert into signal values (1, 'red');
--: expected
insert into signal values (1, 'green');
