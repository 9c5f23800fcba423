-- A row came while a trigger was disabled.
-- doubt: did not fire
-- redo: no
--: setup
create table tag (id int primary key, name text);
create function tidy() returns trigger language plpgsql as $$ begin new.name := lower(new.name); return new; end $$;
create trigger tidy before insert on tag for each row execute function tidy();
--: bad
alter table tag disable trigger tidy;
--: later
insert into tag values (1, 'LOUD');
--: expected
insert into tag values (1, 'loud');
update tag set name = 'LOUD';
