-- undo: --merge profile.settings,profile.roles
--: setup
create table profile (id int primary key, settings jsonb, roles text[]);
insert into profile values (1, '{"theme": {"size": 1.10, "dark": true}, "pins": [1, 2]}', '{admin,"on call"}');
--: bad
update profile set settings = settings #- '{theme,dark}' #- '{pins,0}', roles = array_remove(roles, 'admin');
--: later
update profile set settings = jsonb_set(settings, '{theme,size}', '1.20') || '{"zone": "UTC"}', roles = roles || '{guest}';
update profile set settings = jsonb_insert(settings, '{pins,-1}', '3', true), roles = array_remove(roles, 'on call');
