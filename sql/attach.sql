-- The publications and event triggers. `init` runs this every time, so it mends whatever was dropped or altered.
do $$
declare
  -- From 18 on, decoding stops if two publications disagree on generated columns.
  generated text := case when current_setting('server_version_num')::int >= 180000
                         then ', publish_generated_columns = stored' else '' end;
  listed text := 'update, delete';
  event text;
  tags text[] := array['DROP TABLE', 'DROP SEQUENCE', 'DROP SCHEMA', 'DROP OWNED', 'DROP EXTENSION', 'ALTER SEQUENCE', 'ALTER TABLE', 'CREATE INDEX'];
begin
  -- Inserts need no replica identity, so all tables can publish them. Updates and deletes do, so a table is
  -- listed for those only once it is FULL. The triggers go with the first publication: without it they would
  -- report as empty a table that CREATE TABLE AS has filled.
  begin
    if not exists (select from pg_publication where pubname = 'walback_inserts' and puballtables) then
      if exists (select from pg_publication where pubname = 'walback_inserts') then
        drop publication walback_inserts;
      end if;
      execute format('create publication walback_inserts for all tables with (publish = ''insert, truncate''%s)', generated);
    end if;
    if exists (select from pg_event_trigger where evtname = 'walback_ddl_command_start' and evttags <> tags) then
      drop event trigger walback_ddl_command_start;
    end if;
    foreach event in array array['ddl_command_start', 'ddl_command_end', 'sql_drop', 'table_rewrite'] loop
      if not exists (select from pg_event_trigger where evtname = 'walback_' || event) then
        execute format('create event trigger %I on %I %s execute function walback.on_ddl()', 'walback_' || event, event,
          case event when 'ddl_command_start' then 'when tag in (''' || array_to_string(tags, ''', ''') || ''')' end);
      end if;
      if exists (select from pg_event_trigger where evtname = 'walback_' || event and evtenabled <> 'A') then
        execute format('alter event trigger %I enable always', 'walback_' || event);
      end if;
    end loop;
  exception when insufficient_privilege then
    if exists (select from pg_publication where pubname = 'walback_inserts' and puballtables) then
      raise;
    elsif not exists (select from pg_publication where pubname = 'walback_inserts') then
      execute format('create publication walback_inserts with (publish = ''insert, truncate''%s)', generated);
    end if;
    listed := 'insert, update, delete, truncate';
  end;

  if not exists (select from pg_publication where pubname = 'walback_inserts' and pubinsert and pubtruncate) then
    alter publication walback_inserts set (publish = 'insert, truncate');
  end if;
  if not exists (select from pg_publication where pubname = 'walback_changes') then
    execute format('create publication walback_changes with (publish = %L%s)', listed, generated);
  elsif not exists (select from pg_publication where pubname = 'walback_changes' and pubupdate and pubdelete
                    and (pubinsert and pubtruncate or listed !~ 'insert')) then
    execute format('alter publication walback_changes set (publish = %L)', listed);
  end if;
end $$;
