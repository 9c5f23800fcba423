-- For the session that judges and writes an undo.
do $$
begin
  set session_replication_role = replica;
exception when insufficient_privilege then
  begin
    perform walback.as_replica();
  exception when insufficient_privilege or undefined_function or invalid_schema_name then
    raise insufficient_privilege using message = format('%s may not set session_replication_role', current_user),
      hint = case when current_setting('server_version_num')::int >= 150000
                  then format('run GRANT SET ON PARAMETER session_replication_role TO %I', current_user)
                  else 'PostgreSQL 14 cannot grant that: a target needs a superuser, and docs/roles.md has a way for the source' end;
  end;
end $$;
set client_min_messages = warning;
-- A function may come back before what its body mentions.
set check_function_bodies = off;
set work_mem = '64MB';
set temp_buffers = '64MB';
set default_statistics_target = 10;
set lock_timeout = '5s';
-- A job that says it has committed must survive a crash of the server.
select set_config('synchronous_commit', 'on', false) where current_setting('synchronous_commit') = 'off';
-- In a deadlock the first to check is the one to fail, and that must be us.
do $$
begin
  set deadlock_timeout = '1ms';
exception when insufficient_privilege then
  null; -- Our waits are still shorter than the application's.
end $$;
-- If `serve` dies or is cut off, its locks must not outlive it for long.
set tcp_keepalives_idle = 5;
set tcp_keepalives_interval = 2;
set tcp_keepalives_count = 5;
do $$
begin
  set client_connection_check_interval = '200ms';
exception when invalid_parameter_value then
  null; -- The server's platform lacks it.
end $$;
