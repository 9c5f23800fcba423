-- The publications and event triggers. `init` runs this every time, so it mends whatever was dropped or altered.
do $$
declare
  publication name;
  spares int := 15;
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
      create publication walback_inserts for all tables with (publish = 'insert, truncate');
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
      create publication walback_inserts with (publish = 'insert, truncate');
    end if;
    spares := 0;
  end;

  if not exists (select from pg_publication where pubname = 'walback_inserts' and pubinsert and pubtruncate) then
    alter publication walback_inserts set (publish = 'insert, truncate');
  end if;
  -- Listing a table locks its publication until the commit, so transactions that create tables at the same time each need one.
  for publication in select 'walback_changes' union all select 'walback_changes_' || n from generate_series(2, spares + 1) n loop
    if not exists (select from pg_publication where pubname = publication) then
      execute format('create publication %I', publication);
      execute format('alter publication %I owner to %s', publication, (select pubowner::regrole from pg_publication where pubname = 'walback_changes'));
    elsif not exists (select from pg_publication where pubname = publication and pubinsert and pubupdate and pubdelete and pubtruncate) then
      execute format('alter publication %I set (publish = ''insert, update, delete, truncate'')', publication);
    end if;
  end loop;
  perform walback.publish_generated_columns();
end $$;
