-- Reports the table locks that each command of a rehearsed migration has added, as a label of its transaction. A lock
-- that is held for a millisecond here may be held for an hour in production, and no sampling would see it.
select walback.silence();

create function walback.note_locks() returns event_trigger language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
declare
  known text[] := string_to_array(coalesce(current_setting('walback.locks', true), ''), ',');
  taken text[];
begin
  if tg_event = 'ddl_command_start' then
    perform set_config('walback.began', (extract(epoch from clock_timestamp()) * 1e6)::int8::text, true);
    return;
  end if;
  taken := array(
    select relation || ' ' || mode from pg_locks left join pg_class c on c.oid = relation
    where pid = pg_backend_pid() and locktype = 'relation' and relation >= 16384 and c.relpersistence is distinct from 't'
      and mode in ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
    except select unnest(known));
  if taken <> '{}' then
    perform set_config('walback.locks', array_to_string(known || taken, ','), true);
    perform walback.emit(jsonb_build_object('label', format('walback.locks,%s,%s',
      current_setting('walback.began', true), array_to_string(taken, ','))));
  end if;
end $$;

-- Triggers fire in the order of their names, so these come after the ones that journal the command.
create event trigger walback_watch_start on ddl_command_start execute function walback.note_locks();
create event trigger walback_watch_end on ddl_command_end execute function walback.note_locks();
