-- The event triggers. They run in the application's transaction, so:
--
-- - They never fail its statement. All that they read, they read inside an exception block.
-- - They write outside of one. Writing would give its subtransaction an id, and a transaction with more than 64 of those
--   slows every snapshot on the server. The exception is a write that can fail, as where another event trigger may object.

-- A sequence's position is in no catalog, so it is read before the command that loses it.
create or replace function walback.note_positions() returns void language plpgsql as $$
declare
  words constant text := walback.words(walback.statement());
  named oid[] := walback.relations_in(words);
begin
  if words ~* '\mdrop\s+table\M' then
    named := walback.families(named);
  end if;
  if words ~* '\mdrop\s+(schema|extension|owned)\M' then
    named := named || walback.dependents('pg_class', 'pg_namespace', walback.schemas_in(words))
      || walback.dependents('pg_class', 'pg_extension', array(select oid from pg_extension where extname in (select name from walback.names_in(words))))
      || array(select objid from pg_shdepend where (refclassid, classid, deptype) = ('pg_authid'::regclass, 'pg_class'::regclass, 'o')
               and refobjid in (select oid from pg_roles join walback.names_in(words) on rolname = name) and words ~* '\mowned\M');
  end if;
  perform set_config('walback.positions', coalesce(jsonb_strip_nulls(jsonb_object_agg(oid, walback.position(oid))), '{}')::text, true)
  from pg_class where oid = any(named || walback.dependents('pg_class', 'pg_class', named)) and relkind = 'S' and relpersistence <> 't';
end $$;

-- The protected tables that the command is about to make unlogged. Among several statements, which need not all run, only a
-- table's owner can have it taken out.
create or replace function walback.tables_to_unlog(words text) returns oid[] language plpgsql as $$
begin
  return array(
    select rel from regexp_matches(words, '\malter\s+table\M\s*(?:if\s+exists\M\s*)?(?:only\M[\s(]*)?((?:"[^"]*"|[^;"])*)\mset\s+unlogged\M', 'gi') typed,
                    unnest(walback.relations_in(substring(typed[1] from walback.name_pattern()))) rel
    where exists (select from walback.listed_in(rel))
      and (words !~ ';\s*\S' or exists (select from pg_class where oid = rel and pg_has_role(session_user, relowner, 'member'))));
end $$;

-- In a database without our slot, such as a restored dump, all that matters is that a listing fails no statement.
create or replace function walback.stand_aside(event text) returns void language plpgsql as $$
begin
  if event = 'ddl_command_start' then
    perform walback.delist(unnest(walback.tables_to_unlog(walback.words(walback.statement()))));
  elsif event = 'ddl_command_end' then
    perform walback.delist(oid) from pg_event_trigger_ddl_commands(), unnest(walback.families(array[objid])) rel, walback.user_tables
    where classid = 'pg_class'::regclass and oid = rel and (relreplident <> 'f' or walback.obstacle(oid) is not null);
  end if;
end $$;

create or replace function walback.prepare(tag text) returns void language plpgsql as $$
declare
  words text;
  unlogged oid[] := '{}';
begin
  perform set_config('walback.positions', '{}', true), set_config('walback.writes', '', true);
  begin
    words := lower(walback.words(walback.statement()));
    if tag not in ('CREATE INDEX', 'ALTER TABLE') or tag = 'ALTER TABLE' and words ~ '\m(drop|restart)\M' then
      perform walback.note_positions();
    end if;
    if tag = 'ALTER TABLE' then
      perform set_config('walback.writes', walback.writes_beside_columns(), true);
      if strpos(words, 'unlogged') > 0 then
        unlogged := walback.tables_to_unlog(walback.words(walback.statement()));
      end if;
    end if;
  exception when others then
    null;
  end;
  perform set_config('walback.delisted', unlogged::text, true);
  if unlogged <> '{}' then
    -- The server refuses to make a listed table unlogged. If the command fails, this is rolled back with it.
    perform walback.silence();
    perform walback.delist(unnest(unlogged));
    perform set_config('walback.silent', '', true);
  end if;
  -- A concurrent command takes several transactions, and only the last has an event. This puts the first in the journal.
  if tag in ('CREATE INDEX', 'ALTER TABLE') and strpos(words, 'concurrently') > 0 then
    perform walback.emit('{"schema": {}}');
  end if;
end $$;

-- The calls that bring the protection of some tables in line with a command.
create or replace function walback.duties(event text, tag text, words text, touched oid[], fresh oid[], dropped oid[],
                                          out call text, out may_fail bool) returns setof record language plpgsql as $$
declare
  ends_alter constant bool := event = 'ddl_command_end' and tag = 'ALTER TABLE';
  has_exclusions constant bool := walback.settings() #> '{scope,excluded}' <> '[]';
  t record;
  pattern jsonb;
  publication name;
begin
  if dropped <> '{}' then
    return query select format('walback.forget_table(%s)', rel), false from unnest(dropped) rel where walback.table_note(rel) is not null;
  end if;
  for t in select oid, relkind, relreplident, exists (select from walback.listed_in(oid)) as is_listed, walback.table_note(oid) as note
           from walback.user_tables where oid = any(touched) loop
    pattern := case when has_exclusions then walback.exclusion(t.oid) end;
    if pattern is distinct from t.note -> 'pattern' or t.note ->> 'relation' <> t.oid::regclass::text then
      return query select format('walback.amend_note(%s, %L)', t.oid, jsonb_build_object('pattern', pattern)), false;
    end if;
    if t.is_listed then
      if ends_alter and (t.relreplident <> 'f' or strpos(lower(words), 'full') > 0) then
        if (t.relreplident <> 'f' or words ~* 'replica\s+identity\s+full') and t.oid in (select objid from pg_event_trigger_ddl_commands()) then
          return query select format('walback.keep_full(%s, %L)', t.oid, t.relreplident), true;
          t.relreplident := 'f';
        end if;
      end if;
      -- `serve` withdraws from one that has become excluded, and so learns whether this transaction went on to write it.
      if t.relreplident <> 'f' or walback.obstacle(t.oid) <> 'excluded' then
        return query select format('walback.withdraw_politely(%s)', t.oid), true;
      end if;
      continue;
    elsif ends_alter and t.oid = any(nullif(current_setting('walback.delisted', true), '')::oid[]) then
      return query select format('walback.restore_identity(%s)', t.oid), true;
    end if;
    continue when t.oid <> all(coalesce(fresh, '{}'));
    if t.relkind = 'p' then
      return query select format('walback.fit_attribution(%s)', t.oid), false where not walback.fits_attribution(t.oid);
    elsif walback.obstacle(t.oid) is null then
      publication := walback.free_publication();
      return query select format('walback.enrol(%s, %L)', t.oid, publication), tag = 'ALTER TABLE'
                   where publication is not null or walback.writes_catalog();
    end if;
  end loop;
  if tag = 'CREATE TRIGGER' and event = 'ddl_command_end' then
    -- The trigger of a restored dump takes the place of ours, so that the same dump can be restored again.
    return query select format('walback.drop_attribution(%s, %s)', g.tgrelid, g.oid), true from pg_event_trigger_ddl_commands() c, pg_trigger g
                 where (c.classid, c.objid) = (g.tableoid, g.oid) and starts_with(g.tgname, 'walback_attribution_');
  end if;
end $$;

create or replace function walback.fulfil(calls text[], may_fail bool) returns void language plpgsql as $$
declare
  call text;
begin
  perform walback.silence();
  foreach call in array calls loop
    if may_fail then
      begin
        execute 'select ' || call;
      exception when others then
        null;
      end;
    else
      execute 'select ' || call;
    end if;
  end loop;
  perform set_config('walback.silent', '', true);
end $$;

-- `effects` is what is particular to the event.
create or replace function walback.command_note(event text, tag text, words text, effects jsonb, units jsonb[], touched oid[])
returns text language plpgsql as $$
declare
  entries constant jsonb := jsonb_strip_nulls(effects - 'names' - 'amended') || jsonb_build_object(
    'command', jsonb_build_object(
      'tag', tag, 'objects', coalesce(nullif(effects -> 'names', 'null'), '[]'), 'role', session_user,
      'application', current_setting('application_name'), 'statement', left(walback.showable(), 2000)),
    'backend', (select concat(pid, ' ', extract(epoch from backend_start)) from pg_stat_get_activity(pg_backend_pid())),
    'old_snapshot', walback.has_old_snapshot(), 'time_zone', current_setting('timezone'), 'sets_owner', coalesce(words ~* '\mowner\s+to\M', true),
    'restarts', coalesce(words ~* '\mrestart\M', false),
    'opening', event <> 'ddl_command_end' and tag like 'ALTER %' and tag <> 'ALTER PUBLICATION',
    'positions', case when tag in ('DROP TABLE', 'DROP SEQUENCE', 'DROP SCHEMA', 'DROP OWNED', 'DROP EXTENSION', 'ALTER SEQUENCE', 'ALTER TABLE')
                      then coalesce(nullif(current_setting('walback.positions', true), ''), '{}')::jsonb else '{}' end);
  amended oid[];
begin
  if effects ? 'amended' then
    amended := translate(effects ->> 'amended', '[]', '{}');
  elsif touched <> '{}' then
    units := array(select distinct unnest(units || walback.units_of_tables(touched, words)));
  end if;
  if units <> '{}' or amended <> '{}' then
    return format('{"schema": %s}', walback.account_text(units, amended, entries));
  end if;
  return jsonb_build_object('schema', entries);
end $$;

create or replace function walback.report(event text, tag text) returns void language plpgsql as $$
declare
  words text;
  e record;
  delisted oid[];
  calls text[];
  may_fail bool;
  fault text;
  fault_state text;
  note jsonb;
  units jsonb[];
  message bytea;
begin
  begin
    words := case when tag like 'CREATE %' and walback.statement() is not null then '' else walback.words(walback.statement()) end;
    if event = 'table_rewrite' then
      e := walback.rewrite_effects();
    elsif event = 'sql_drop' then
      e := walback.drop_effects(tag);
    else
      e := walback.end_effects(tag, words);
    end if;
    if e.note is null then
      return;
    elsif event = 'ddl_command_end' and tag = 'ALTER TABLE' then
      delisted := nullif(nullif(current_setting('walback.delisted', true), ''), '{}');
      e.touched := e.touched || delisted;
      e.fresh := e.fresh || delisted;
    end if;
    note := e.note;
    units := e.units || array(select walback.address('pg_class', unnest(e.touched)) where walback.has_old_snapshot());
    if e.touched <> '{}' or e.note -> 'dropped' <> 'null' or tag = 'CREATE TRIGGER' then
      select array_agg(d.call), bool_or(d.may_fail) into calls, may_fail
      from walback.duties(event, tag, words, e.touched, e.fresh, translate(e.note ->> 'dropped', '[]', '{}')::oid[]) d;
    end if;
    if calls is not null then
      may_fail := may_fail or e.note ->> 'in_extension' = 'true' or walback.has_old_snapshot() and tag not like 'CREATE %' or exists (
        select from pg_event_trigger where evtenabled <> 'D' and evtevent ~ '^(ddl|sql)_' and evtfoid <> 'walback.on_ddl'::regproc);
    end if;
  exception when others then
    fault := sqlerrm;
    fault_state := sqlstate;
  end;
  if calls is not null and fault is null then
    perform walback.fulfil(calls, may_fail is true);
  end if;
  begin
    if fault is null then
      message := walback.signed(walback.command_note(event, tag, words, e.note, e.units, e.touched));
    end if;
  exception when others then
    fault := sqlerrm;
    fault_state := sqlstate;
  end;
  if fault is not null then
    begin
      -- An old snapshot shows a row twice if we have changed what another has changed since. `serve` then finds out what we did.
      message := walback.signed(case when walback.has_old_snapshot() and fault_state = '21000'
        then walback.command_note(event, tag, words, coalesce(note, '{}') - 'amended' || jsonb_build_object('unread', units), '{}', '{}')
        else jsonb_build_object('schema', jsonb_build_object('fault', tag || ': ' || fault))::text end);
    exception when others then
      return;
    end;
  end if;
  perform walback.send(message);
end $$;

-- A restored dump carries this trigger too. It acts only where our slot is.
-- The planner's settings make the plans, which a session keeps, good for a catalog of any size.
create or replace function walback.handle_event(tg_event text, tg_tag text, path text) returns void language plpgsql
set search_path = pg_catalog, pg_temp set client_min_messages = error set exit_on_error = off set standard_conforming_strings = on
set quote_all_identifiers = off set plan_cache_mode = force_generic_plan set jit = off set max_parallel_workers_per_gather = 0
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off set enable_mergejoin = off
set enable_nestloop = on set enable_indexscan = on as $$
begin
  begin
    if current_setting('walback.silent', true) <> '' and current_setting('walback.silent', true) = walback.sign('silent')::text then
      return;
    elsif not walback.is_active() then
      -- The restore of a dump ends with this command, for the secret.
      if tg_tag = 'REFRESH MATERIALIZED VIEW' then
        perform walback.publish_generated_columns();
      elsif tg_tag = 'ALTER TABLE' then
        perform set_config('walback.command_path', path, true), walback.find_statement(tg_event, tg_tag), walback.stand_aside(tg_event);
      end if;
      return;
    end if;
    path := set_config('walback.command_path', path, true);
    begin
      perform walback.find_statement(tg_event, tg_tag);
    exception when others then
      path := set_config('walback.statement', '', true);
    end;
  exception when others then
    return;
  end;
  if tg_event = 'ddl_command_start' then
    perform walback.prepare(tg_tag);
  else
    perform walback.report(tg_event, tg_tag);
  end if;
end $$;

-- A SET clause would hide the command's search path. So this runs under that, and every name in it has its schema.
create or replace function walback.on_ddl() returns event_trigger language plpgsql security definer as $$
begin
  perform walback.handle_event(tg_event, tg_tag, pg_catalog.current_setting('search_path'::pg_catalog.text));
end $$;

create or replace function walback.is_active() returns bool language plpgsql as $$
begin
  return exists (select from pg_replication_slots where slot_name = walback.settings() ->> 'slot' and database = current_database())
         and walback.current_secret() is not null;
end $$;

-- Names the current transaction, for `--label`. Every role may call it.
create or replace function walback.label(name text) returns void language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
begin
  if coalesce(length(name), 0) not between 1 and 200 then
    raise exception 'a label must have from 1 to 200 characters' using errcode = 'invalid_parameter_value';
  elsif walback.is_active() then
    perform walback.emit(jsonb_build_object('label', name));
  end if;
end $$;
