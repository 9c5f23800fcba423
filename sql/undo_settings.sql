-- For the session that judges and writes an undo.
set session_replication_role = replica;
set client_min_messages = warning;
-- A function may come back before what its body mentions.
set check_function_bodies = off;
set work_mem = '64MB';
set temp_buffers = '64MB';
set lock_timeout = '5s';
-- A job that says it has committed must survive a crash of the server.
select set_config('synchronous_commit', 'on', false) where current_setting('synchronous_commit') = 'off';
-- In a deadlock the first to check is the one to fail, and that must be us.
set deadlock_timeout = '1ms';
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
