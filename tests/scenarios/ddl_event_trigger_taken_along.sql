--: setup
create function audit() returns event_trigger language plpgsql as 'begin end';
create event trigger audit on ddl_command_end execute function audit();
--: bad
drop function audit cascade;
