-- undo: --merge profile.roles
-- refused: cell_changed
--: setup
create table profile (id int primary key, roles text[]);
insert into profile values (1, '{admin,guest}');
--: bad
update profile set roles = '{guest}';
--: later
update profile set roles = roles || '{admin}';
