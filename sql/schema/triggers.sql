-- The event triggers' side: what a command touched, and the note that reports it.

-- The tables whose definitions the command that just ended may have changed.
create or replace function walback.tables_touched(tag text) returns oid[] language plpgsql as $$
declare
  c record;
  touched oid[] := '{}';
  everything boolean := tag like '% PUBLICATION';
begin
  for c in select * from pg_event_trigger_ddl_commands() loop
    if c.object_type = 'publication relation' then
      everything := false;
      touched := touched || array(select prrelid from pg_publication_rel where oid = c.objid union
        select relid::oid from pg_publication_rel, pg_partition_tree(prrelid) where oid = c.objid);
    elsif c.object_type = 'schema' then
      touched := touched || array(select oid from pg_class where relnamespace = c.objid);
    elsif tag = 'ALTER TYPE' or c.object_type = 'composite type' then
      touched := touched || array(
        select attrelid from pg_attribute where atttypid >= 16384 and attnum > 0 and exists (
          select from walback.types_within(atttypid) typ join pg_type t on t.oid = typ where c.objid in (t.oid, t.typrelid))
        union (with recursive below(id) as (
          select t.oid from pg_class t join pg_type y on y.oid = t.reloftype where c.objid in (y.oid, y.typrelid)
          union select inhrelid from pg_inherits join below on inhparent = id) table below));
    elsif c.classid = 'pg_class'::regclass then
      touched := touched || coalesce((select indrelid from pg_index where indexrelid = c.objid), c.objid);
      -- Only one table or index is reported when a command recurses, attaches or detaches. Its locks name the other
      -- tables, and new rows of pg_inherits the other indexes.
      if c.object_type = 'index' and (select relkind = 'I' from pg_class where oid = c.objid) then
        touched := touched || array(
          with recursive below(id) as (select c.objid union select inhrelid from pg_inherits join below on inhparent = id where age(pg_inherits.xmin) <= 0),
                         above(id) as (select c.objid union select inhparent from pg_inherits join above on inhrelid = id)
          select indrelid from pg_index where indexrelid in (table below union table above));
      elsif tag in ('ALTER TABLE', 'ALTER FOREIGN TABLE') and (select relhassubclass or relkind = 'p' from pg_class where oid = c.objid) then
        touched := touched || array(
          with recursive below(id) as (select c.objid union select inhrelid from pg_inherits join below on inhparent = id)
          select relation from pg_locks where pid = pg_backend_pid() and locktype = 'relation'
            and (mode = 'AccessExclusiveLock' or mode !~ '^(AccessShare|Row)' and relation in (table below)));
      end if;
    elsif c.object_type = 'trigger' and tag <> 'COMMENT' then
      touched := touched || array(
        with recursive below(id, rel) as (
          select oid, tgrelid from pg_trigger where oid = c.objid and tgtype & 1 = 1
          union select t.oid, tgrelid from below join pg_inherits on inhparent = rel join pg_trigger t on (tgrelid, tgparentid) = (inhrelid, id))
        select rel from below join pg_trigger on oid = id where id <> c.objid and tgenabled <> 'O');
    elsif c.object_type = 'extension' then
      touched := touched || array(select objid from pg_depend
        where (refclassid, refobjid, classid, deptype) = (c.classid, c.objid, 'pg_class'::regclass, 'e'));
    elsif c.classid = 'pg_constraint'::regclass then
      touched := touched || (select conrelid from pg_constraint where oid = c.objid);
    end if;
  end loop;
  if everything or tag = 'ALTER PUBLICATION' and exists (
      select from pg_event_trigger_ddl_commands() where object_type = 'publication namespace') then
    return array(select oid from walback.user_tables);
  end if;
  return touched;
end $$;

-- GRANT names no object, so its objects are found by the catalog rows that this transaction has written since the
-- last GRANT.
create or replace function walback.units_granted() returns jsonb[] language plpgsql as $$
declare
  mine xid[] := array(select transactionid from pg_locks where pid = pg_backend_pid() and granted and locktype = 'transactionid');
  reported int8 := coalesce(substring(current_setting('walback.granted', true) from '^\d{1,10}$')::int8, -1);
  units jsonb[];
begin
  select array_agg(distinct unit) filter (where walback.is_users(unit)), max(command) into units, reported from (
    select coalesce(walback.unit_of(class, id), walback.address('pg_default_acl', 0)) as unit, cmin::text::int8 as command from (
      select 'pg_class'::regclass, oid, xmin, cmin from pg_class
      union all select 'pg_class', attrelid, xmin, cmin from pg_attribute where attrelid >= 16384
      union all select 'pg_type', oid, xmin, cmin from pg_type where typacl is not null
      union all select 'pg_proc', oid, xmin, cmin from pg_proc where proacl is not null
      union all select 'pg_namespace', oid, xmin, cmin from pg_namespace
      union all select 'pg_policy', oid, xmin, cmin from pg_policy
      union all select 'pg_default_acl', oid, xmin, cmin from pg_default_acl
      union all select 'pg_language', oid, xmin, cmin from pg_language
      union all select 'pg_foreign_server', oid, xmin, cmin from pg_foreign_server
      union all select 'pg_foreign_data_wrapper', oid, xmin, cmin from pg_foreign_data_wrapper
    ) written(class, id, xmin, cmin) where xmin = any(mine) and cmin::text::int8 > reported offset 0) recent;
  perform set_config('walback.granted', reported::text, true) where reported is not null;
  return coalesce(units, '{}');
end $$;

-- The command's own text. `current_query` has only the outermost statement when a function or a DO block runs it.
create or replace function walback.statement() returns text language plpgsql as $$
declare
  stack text;
begin
  get diagnostics stack = pg_context;
  stack := substring(stack from '\n[^\n]*on_ddl\(\)[^\n]*\n(.*)$');
  if stack is null then
    return current_query();
  end if;
  return substring(stack from '^SQL statement "(.*?)"\nPL/pgSQL function ');
end $$;

-- A sequence's position is in no catalog, so it is read before the command that loses it. Nothing is emitted here:
-- that would break DROP INDEX CONCURRENTLY.
create or replace function walback.note_positions() returns void language plpgsql as $$
declare
  statement text := lower(concat(walback.statement()));
begin
  perform set_config('walback.positions', coalesce(jsonb_strip_nulls(jsonb_object_agg(oid, walback.position(oid))), '{}')::text, true)
  from (select c.oid from pg_sequence join pg_class c on c.oid = seqrelid join pg_namespace n on n.oid = c.relnamespace
        where c.relpersistence <> 't' and (strpos(statement, lower(c.relname)) > 0
          or statement ~ '\m(owned|extension)\M' or statement like '%schema%' and strpos(statement, lower(nspname)) > 0
          or exists (select from pg_depend join pg_class t on t.oid = refobjid
                     where (classid, objid) = ('pg_class'::regclass, c.oid) and refobjsubid > 0 and strpos(statement, lower(t.relname)) > 0))
        limit 200) named;
end $$;

create or replace function walback.report(event text, tag text) returns void language plpgsql as $$
declare
  names text[];
  unmodelled jsonb;
  units jsonb[] := '{}';
  gone jsonb[] := '{}';
  gone_names jsonb;
  in_script bool := false;
  touched oid[] := '{}';
  fresh oid[] := '{}';
  dropped oid[] := '{}';
  rewritten oid[] := '{}';
  retypes bool;
  rel oid;
  statement text;
  showable text;
  account jsonb := '{}';
begin
  statement := walback.statement();
  showable := case when statement !~* 'password\s*(=|e?''|u&''|\$)|://[^\s/]*:[^\s/]*@' then statement end;
  if event = 'table_rewrite' then
    rel := pg_event_trigger_table_rewrite_oid();
    -- The reasons are bits: 1 persistence, 2 a default, 4 a column's type, 8 the access method.
    if pg_event_trigger_table_rewrite_reason() & 1 <> 0 then
      perform set_config('walback.made_logged', rel::text, true);
    end if;
    if pg_event_trigger_table_rewrite_reason() & 6 <> 0 and rel in (select oid from walback.user_tables) then
      names := array[rel::regclass::text];
      rewritten := array[rel];
      retypes := pg_event_trigger_table_rewrite_reason() & 4 <> 0;
    end if;
  elsif event = 'sql_drop' then
    select array_agg(object_identity) filter (where original or normal and object_type in ('table', 'view', 'table column')),
           jsonb_agg(jsonb_build_array(walback.address(classid, objid, objsubid), object_type, object_identity, address_names, original))
             filter (where not ours and schema_name is distinct from 'pg_toast'),
           coalesce(array_agg(walback.address('pg_namespace', n.oid)) filter (where n.oid is not null), '{}')
             || case when bool_or(object_type = 'default acl') then array[walback.address('pg_default_acl', 0)] end,
           coalesce(array_agg(walback.address(classid, objid, objsubid)) filter (where not ours), '{}'),
           coalesce(array_agg(objid) filter (where object_type = 'table'), '{}'),
           coalesce(array_agg(objid) filter (where object_type = 'table column' and tag not like 'ALTER %'), '{}')
             -- A partition's copy of a trigger is a facet of that partition.
             || array_agg((select t.oid from walback.user_tables t where array[t.nspname::text, t.relname] = address_names[1:2]))
                filter (where object_type = 'trigger' and not original and not normal and tag in ('DROP TRIGGER', 'DROP FUNCTION'))
    into names, gone_names, units, gone, dropped, touched
    from pg_event_trigger_dropped_objects() left join pg_namespace n on object_type = 'default acl' and nspname = address_names[2],
         lateral (select object_identity ~ '( in publication walback_changes|^walback_(changes|inserts))$|^walback_attribution_.* on ') o(ours)
    where not is_temporary and schema_name is distinct from 'walback';
    if units <> '{}' then
      names := coalesce(names, '{}');
    end if;
    if exists (select from pg_event_trigger_dropped_objects() where object_type = 'publication' or tag = 'ALTER PUBLICATION') then
      names := coalesce(names, '{}');
      touched := array(select oid from walback.user_tables);
    end if;
  else
    select array_agg(distinct object_identity) filter (where object_identity is not null),
           jsonb_agg(distinct jsonb_build_array(0, concat_ws(' ', lower(object_type), object_identity))) filter (where case
             when tag in ('GRANT', 'REVOKE', 'DROP OWNED') then object_type = 'LARGE OBJECT'
             when tag = 'ALTER DEFAULT PRIVILEGES' or in_extension then false
             when tag = 'ALTER EXTENSION' then statement !~* '\mset\s+schema\M'
             else unit is null or tag = 'ALTER USER MAPPING' or tag ~ '(SERVER|WRAPPER|FOREIGN TABLE)$' and tag like 'ALTER %' and showable is null
               or unit ->> 0 = 'pg_extension'::regclass::oid::text and object_type <> 'extension' end),
           coalesce(bool_or(in_extension), false),
           coalesce(array_agg(distinct unit) filter (where unit is not null), '{}'),
           coalesce(array_agg(objid) filter (where command_tag in ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO')
                                             or objid::text = current_setting('walback.made_logged', true)
                                             -- Another event trigger may alter a table before we hear of its making.
                                             or command_tag = 'ALTER TABLE' and (select age(xmin) <= 0 from pg_attribute
                                                                                 where (attrelid, attnum) = (objid, -1))), '{}')
    into names, unmodelled, in_script, units, fresh
    from pg_event_trigger_ddl_commands(), lateral (select case when objid is not null then walback.unit_of(classid, objid) end offset 0) u(unit)
    where coalesce(schema_name, '') !~ '^(walback$|pg_temp)' and coalesce(object_identity, '') !~ ' on pg_temp'
      and (not in_extension or object_type in ('table', 'schema'));
    if tag in ('GRANT', 'REVOKE', 'DROP OWNED') then
      units := walback.units_granted();
    elsif tag = 'ALTER TYPE' and statement ~* '\mattribute\M' then
      -- It rebuilds the checks of domains that read the attribute.
      units := units || array(select walback.address('pg_type', contypid) from pg_constraint where contypid >= 16384 and age(xmin) <= 0);
    elsif tag = 'ALTER DEFAULT PRIVILEGES' then
      -- Taking the last one away deletes its row.
      units := walback.units_granted() || walback.address('pg_default_acl', 0) || array(
        select unit from walback.units join pg_namespace n on (class, id) = (n.tableoid, n.oid)
        where coalesce(strpos(lower(statement), lower(replace(nspname, '"', '""'))) > 0, true));
    end if;
    if units <> '{}' or unmodelled is not null then
      names := coalesce(names, '{}');
    end if;
    if names is not null then
      touched := walback.tables_touched(tag);
    end if;
  end if;
  if names is null or tag = 'REINDEX' then
    return;
  end if;
  if event = 'ddl_command_end' and tag = 'ALTER TABLE' and coalesce(statement ~* '\midentity\M', true) then
    perform walback.keep_full(oid, relreplident) from (
      select oid, relreplident from pg_class where oid = any(touched) and (relreplident <> 'f' or statement ~* 'replica\s+identity\s+full')
        and oid in (select objid from pg_event_trigger_ddl_commands()) offset 0) altered
    where walback.listing(oid) is not null;
  end if;

  perform walback.remember_identity(table_gone, 'd') from unnest(dropped) table_gone;
  if walback.settings() #> '{scope,excluded}' <> '[]' then
    perform walback.note_exclusion(table_gone, null) from unnest(dropped) table_gone;
    perform walback.note_exclusion(oid, walback.exclusion(oid)) from walback.user_tables where oid = any(touched);
  end if;
  for rel in select oid from walback.user_tables where oid = any(touched) and relkind = 'r' loop
    if walback.listing(rel) is null then
      if rel = any(fresh) and walback.obstacle(rel) is null then
        perform walback.enrol_at_once(rel);
      end if;
    elsif (select relreplident <> 'f' from pg_class where oid = rel) or walback.obstacle(rel) is not null then
      perform walback.withdraw_politely(rel);
    end if;
  end loop;

  if fresh <> '{}' then
    perform walback.fit_attribution(oid) from walback.user_tables where oid = any(fresh) and relkind = 'p';
  elsif tag = 'CREATE TRIGGER' and event = 'ddl_command_end' then
    -- The trigger of a restored dump takes the place of ours, so that the same dump can be restored again.
    perform walback.drop_attribution(t.tgrelid, t.oid) from pg_event_trigger_ddl_commands() c, pg_trigger t
    where (c.classid, c.objid) = (t.tableoid, t.oid) and starts_with(t.tgname, 'walback_attribution_');
  end if;

  -- A DROP COLUMN by itself changes only what `sql_drop` has reported. Reading the rest would double its time.
  if event = 'ddl_command_end' and cardinality(touched) = 1 and statement ~*
     '^\s*alter\s+table\s+[^\s,;]+\s+drop\s+(column\s+)?[^\s,;]+(\s+cascade)?\s*;?\s*$' then
    account := jsonb_build_object('snapshot', pg_current_snapshot()::text, 'tables', walback.describe(touched));
    units := '{}';
  elsif touched <> '{}' then
    -- A table's sequences follow its owner and schema, and a change of type rebuilds the foreign keys to it.
    units := array(
      select unnest(units) union select walback.address('pg_class', id) from (
        select oid from pg_class where oid = any(touched) and relkind in ('r', 'p', 'f', 'S') and relpersistence <> 't'
          and oid >= 16384 and relnamespace <> 'walback'::regnamespace
        union select objid from pg_depend join pg_sequence on seqrelid = objid
        where (classid, refclassid) = ('pg_class'::regclass, 'pg_class'::regclass) and refobjid = any(touched)
        union select conrelid from pg_constraint where confrelid = any(touched) and statement ~* '\mtype\M' and age(xmin) <= 0
      ) related(id));
  end if;
  if units <> '{}' then
    account := walback.account(units);
  end if;
  perform walback.emit(jsonb_build_object('schema', account || jsonb_build_object(
    'command', jsonb_build_object(
      'tag', tag, 'objects', names, 'role', session_user, 'application', current_setting('application_name'),
      'statement', left(showable, 2000)),
    'backend', (select concat(pid, ' ', extract(epoch from backend_start)) from pg_stat_get_activity(pg_backend_pid())),
    'retyping', case when event <> 'table_rewrite' then null when not retypes then ''
                     when length(statement) < 1000000 then showable end,
    'settings', case when event <> 'table_rewrite' then '{}' else (
      select jsonb_object_agg(name, current_setting(name)) || jsonb_build_object('search_path', replace(current_setting('walback.command_path', true), '"$user"',
        quote_ident(coalesce(nullif(current_setting('role'), 'none'), session_user))))
      from unnest('{datestyle, intervalstyle, extra_float_digits, bytea_output, lc_monetary}'::text[]) name) end,
    'time_zone', current_setting('timezone'), 'sets_owner', coalesce(statement ~* '\mowner\s+to\M', true),
    'restarts', coalesce(statement ~* '\mrestart\M', false),
    'opening', event <> 'ddl_command_end' and tag like 'ALTER %' and tag <> 'ALTER PUBLICATION',
    'positions', case when tag in ('DROP TABLE', 'DROP SEQUENCE', 'DROP SCHEMA', 'DROP OWNED', 'DROP EXTENSION', 'ALTER SEQUENCE', 'ALTER TABLE')
                      then coalesce(nullif(current_setting('walback.positions', true), ''), '{}')::jsonb else '{}' end,
    'unmodelled', coalesce(unmodelled, '[]'), 'in_extension', in_script,
    'gone', gone, 'gone_names', coalesce(gone_names, '[]'), 'dropped', dropped::int8[], 'rewritten', rewritten::int8[])));
end $$;

-- A restored dump carries this trigger too. It acts only where our slot is, and never fails the user's statement.
create or replace function walback.handle_event(tg_event text, tg_tag text, path text) returns void language plpgsql
set search_path = pg_catalog, pg_temp set client_min_messages = error set jit = off
set standard_conforming_strings = on set plan_cache_mode = force_generic_plan as $$
begin
  if not walback.is_active() then
    return;
  elsif tg_event = 'ddl_command_start' then
    -- A concurrent command takes several transactions, and only the last has an event. This puts the first in the journal.
    if tg_tag in ('CREATE INDEX', 'ALTER TABLE') and strpos(lower(current_query()), 'concurrently') > 0 then
      perform walback.emit('{"schema": {}}');
    end if;
    perform set_config('walback.positions', '{}', true);
    if tg_tag <> 'CREATE INDEX' and (tg_tag <> 'ALTER TABLE' or walback.statement() ~* '\m(drop|restart)\M') then
      perform walback.note_positions();
    end if;
    return;
  elsif current_setting('walback.silent', true) <> '' and current_setting('walback.silent', true) = walback.sign('silent')::text then
    return;
  end if;
  perform walback.silence();
  if tg_event = 'table_rewrite' then
    perform set_config('walback.command_path', path, true);
  end if;
  perform walback.report(tg_event, tg_tag);
  perform set_config('walback.silent', '', true);
exception when others then
  begin
    perform walback.emit(jsonb_build_object('schema', jsonb_build_object('fault', tg_tag || ': ' || sqlerrm)))
    where tg_event <> 'ddl_command_start';
  exception when others then
    null;
  end;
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
