-- What a command has changed. None of this writes, and none of it reads more of the catalog than the command has to do with.
--
-- `words` is the command's text without literals and comments. Where that is not known, more is read.

-- Some tables or indexes, with their partitions and children. pg_partition_tree would wait for a locked one.
create or replace function walback.families(tops oid[]) returns oid[] language plpgsql stable as $$
begin
  return array(with recursive below(id) as (select unnest(tops) union select inhrelid from below join pg_inherits on inhparent = id)
               table below);
end $$;

-- The objects of one catalog that depend on some of another.
create or replace function walback.dependents(wanted regclass, class regclass, ids oid[]) returns oid[] language plpgsql stable as $$
begin
  return array(select objid from pg_depend where refclassid = class and refobjid = any(ids) and classid = wanted);
end $$;

-- The tables with a column of a type, or of one that is made of it.
create or replace function walback.tables_holding(type oid) returns oid[] language plpgsql stable as $$
begin
  return walback.families(array(
    with recursive holders(id) as (
      select type
      union select case classid when 'pg_type'::regclass then objid else (select reltype from pg_class where oid = objid) end
      from holders join pg_depend on (refclassid, refobjid) = ('pg_type'::regclass, id)
      where classid in ('pg_type'::regclass, 'pg_class'::regclass))
    select typrelid from holders join pg_type on oid = id where typrelid <> 0));
end $$;

-- The tables whose protection depends on a publication that need not list them. NULL stands for one that is gone.
create or replace function walback.tables_affected_by(publication oid) returns oid[] language plpgsql stable as $$
begin
  if not exists (select from pg_publication where pubname = 'walback_inserts' and oid is distinct from publication) then
    return array(select oid from walback.user_tables);
  elsif current_setting('server_version_num')::int < 180000 then
    return '{}';
  elsif exists (select from pg_publication where oid = publication and not puballtables
                and not exists (select from pg_publication_namespace where pnpubid = publication)) then
    return '{}';
  end if;
  return array(select adrelid from pg_attrdef join pg_attribute on (attrelid, attnum) = (adrelid, adnum) where attgenerated = 's');
end $$;

-- The server reports one table or index when a command recurses, attaches or detaches. These are the others.
create or replace function walback.relatives_touched(rel oid, tag text, words text) returns oid[] language plpgsql as $$
declare
  is_index constant bool := (select relkind = 'I' from pg_class where oid = rel);
  partition text := substring(words from '(?i)\m(?:at|de)tach\s+partition\M(.*)');
  found_ones oid[];
begin
  if partition is not null and words !~ ';\s*\S' then
    found_ones := walback.families(walback.relations_in(substring(partition from walback.name_pattern())));
  end if;
  if is_index then
    return array(
      with recursive above(id) as (select rel union select inhparent from pg_inherits join above on inhrelid = id),
                     below(id) as (select rel union select inhrelid from pg_inherits join below on inhparent = id where age(pg_inherits.xmin) <= 0)
      select indrelid from pg_index where indexrelid = any(array(table above) || case
        when found_ones <> '{}' then found_ones when tag = 'CREATE INDEX' or words is null or partition is not null then array(table below) end));
  elsif found_ones <> '{}' then
    return found_ones;
  end if;
  return array(
    select relation from pg_locks where pid = pg_backend_pid() and locktype = 'relation'
      and (mode !~ '^(AccessShare|Row)' and relation in (select unnest(walback.families(array[rel])))
           or mode = 'AccessExclusiveLock' and (words is null or partition is not null)));
end $$;

-- The tables whose definitions the command that just ended may have changed.
drop function if exists walback.tables_touched(text);
create or replace function walback.tables_touched(tag text, words text) returns oid[] language plpgsql as $$
declare
  c record;
  touched oid[] := '{}';
begin
  for c in select classid, objid, object_type from pg_event_trigger_ddl_commands() loop
    if c.object_type = 'composite type' or c.classid = 'pg_class'::regclass and tag = 'ALTER TYPE' then
      touched := touched || walback.tables_holding(
        case c.classid when 'pg_type'::regclass then c.objid else (select reltype from pg_class where oid = c.objid) end);
    elsif c.classid = 'pg_class'::regclass then
      touched := touched || coalesce((select indrelid from pg_index where indexrelid = c.objid), c.objid);
      if (select relkind = 'I' or tag in ('ALTER TABLE', 'ALTER FOREIGN TABLE') and (relhassubclass or relkind = 'p')
          from pg_class where oid = c.objid) then
        touched := touched || walback.relatives_touched(c.objid, tag, words);
      end if;
    elsif c.classid = 'pg_constraint'::regclass then
      touched := touched || (select conrelid from pg_constraint where oid = c.objid);
    elsif tag = 'COMMENT' then
      null;
    elsif tag = 'ALTER TYPE' then
      touched := touched || walback.tables_holding(c.objid);
    elsif c.object_type in ('schema', 'extension') then
      touched := touched || walback.dependents('pg_class', c.classid, array[c.objid]);
    elsif c.object_type = 'publication relation' then
      touched := touched || walback.families(array(select prrelid from pg_publication_rel where oid = c.objid));
    elsif c.object_type = 'publication namespace' then
      touched := touched || walback.tables_affected_by((select pnpubid from pg_publication_namespace where oid = c.objid));
    elsif c.object_type = 'publication' then
      touched := touched || walback.tables_affected_by(c.objid) || walback.families(array(
        select prrelid from pg_publication_rel where oid = any(walback.dependents('pg_publication_rel', c.classid, array[c.objid]))));
    elsif c.object_type = 'trigger' then
      touched := touched || array(
        with recursive below(id, rel) as (
          select oid, tgrelid from pg_trigger where oid = c.objid and tgtype & 1 = 1
          union select t.oid, tgrelid from below join pg_inherits on inhparent = rel join pg_trigger t on (tgrelid, tgparentid) = (inhrelid, id))
        select rel from below join pg_trigger on oid = id where id <> c.objid and tgenabled <> 'O');
    end if;
  end loop;
  return touched;
end $$;

-- The server reports no object for a GRANT. Of those that its words can mean, these have a row that it has written.
drop function if exists walback.units_granted();
create or replace function walback.units_granted(words text) returns jsonb[] language plpgsql as $$
declare
  names name[];
  schemas oid[];
  relations oid[];
  routines oid[];
begin
  if words is null or words ~* '\mu&"' then
    return walback.address('pg_default_acl', 0) || array(
      select unit from unnest(walback.units_written_here()) unit where (unit ->> 0)::oid <> 'pg_database'::regclass);
  end if;
  names := array(select name from walback.names_in(words));
  schemas := walback.schemas_in(substring(words from '(?i)\min\s+schema\M(.*)'));
  relations := walback.relations_in(words) || walback.dependents('pg_class', 'pg_namespace', schemas);
  routines := walback.dependents('pg_proc', 'pg_namespace', schemas);
  return array(select distinct unit from (
    select coalesce(walback.unit_of(class, id), walback.address('pg_default_acl', 0)) as unit from (
      select tableoid, oid, xmin from pg_class where oid = any(relations)
      union all select 'pg_class'::regclass, attrelid, xmin from pg_attribute where attrelid = any(relations)
      union all select p.tableoid, p.oid, p.xmin from walback.names_in(words) n, pg_proc p where proname = name and pronamespace = any(n.schemas)
      union all select tableoid, oid, xmin from pg_proc where oid = any(routines)
      union all select t.tableoid, t.oid, t.xmin from walback.names_in(words) n, pg_type t
        where typname = name and typnamespace = any(n.schemas) and typacl is not null
      union all select tableoid, oid, xmin from pg_namespace where nspname = any(names)
      union all select tableoid, oid, xmin from pg_language where lanname = any(names)
      union all select tableoid, oid, xmin from pg_foreign_server where srvname = any(names)
      union all select tableoid, oid, xmin from pg_foreign_data_wrapper where fdwname = any(names)
    ) named(class, id, xmin) where age(xmin) <= 0 group by class, id offset 0) written where walback.is_users(unit));
end $$;

-- A count that moves when this session writes to a catalog about tables, other than those about their columns. What is
-- deleted from the last three is reported as dropped.
create or replace function walback.writes_beside_columns() returns text language plpgsql as $$
begin
  return (select sum(pg_stat_get_xact_tuples_inserted(catalog) + pg_stat_get_xact_tuples_updated(catalog)
                     + case when n > 7 then 0 else pg_stat_get_xact_tuples_deleted(catalog) end)
          from unnest('{pg_trigger, pg_rewrite, pg_policy, pg_publication_rel, pg_inherits, pg_sequence, pg_type,
                        pg_index, pg_constraint, pg_statistic_ext}'::regclass[]) with ordinality c(catalog, n)
          where current_setting('track_counts')::bool);
end $$;

-- Whether an ALTER TABLE has changed nothing but columns and their defaults. The twin by which an undo moves a column
-- can be told only beside the other columns.
create or replace function walback.alters_only_columns(rel oid, words text) returns bool language plpgsql as $$
begin
  return coalesce(current_setting('walback.writes', true) = walback.writes_beside_columns()
    and substring(words from '(?i)^\s*alter\s+table\s+(?:if\s+exists\s+)?(?:only\s+)?(?:"[^"]*"|[^\s"])+\s+(\w+)') ~* '^(add|drop|alter)$'
    and regexp_replace(words, '\([^()]*\)', '', 'g') !~* ',\s*(?!add\M|drop\M|alter\M)\S|;\s*\S|\mconstraint\M'
    and (select relkind in ('r', 'p') from pg_class where oid = rel)
    and not exists (select from pg_attribute where attrelid = rel and starts_with(attname, 'walback_moved_')), false);
end $$;

-- Each of the next three gives what is particular to one event in the command's note, and the units and tables to describe.
-- `fresh` are the tables that may be protected at once. There is no note if the command is none of our concern.

create or replace function walback.rewrite_effects(out note jsonb, out units jsonb[], out touched oid[], out fresh oid[])
language plpgsql as $$
declare
  rel constant oid := pg_event_trigger_table_rewrite_oid();
  -- Its bits: 1 persistence, 2 a default, 4 a column's type, 8 the access method.
  reason constant int := pg_event_trigger_table_rewrite_reason();
begin
  if reason & 1 <> 0 then
    perform set_config('walback.made_logged', rel::text, true);
  end if;
  if reason & 6 <> 0 and exists (select from walback.user_tables where oid = rel) then
    note := jsonb_build_object(
      'names', array[rel::regclass::text], 'rewritten', array[rel::int8],
      'retyping', case when reason & 4 = 0 then '' when octet_length(walback.statement()) < 1000000 then walback.showable() end,
      'settings', (select jsonb_object_agg(name, current_setting(name)) || jsonb_build_object('search_path', walback.command_path())
                   from unnest('{datestyle, intervalstyle, extra_float_digits, bytea_output, lc_monetary}'::text[]) name));
  end if;
end $$;

create or replace function walback.drop_effects(tag text, out note jsonb, out units jsonb[], out touched oid[], out fresh oid[])
language plpgsql as $$
declare
  kinds text[];
begin
  select jsonb_build_object(
           'names', array_agg(object_identity) filter (where original or normal and object_type in ('table', 'view', 'table column')),
           'gone_names', jsonb_agg(jsonb_build_array(walback.address(classid, objid, objsubid), object_type, object_identity, address_names, original))
                         filter (where not ours and schema_name is distinct from 'pg_toast'),
           'gone', array_agg(walback.address(classid, objid, objsubid)) filter (where not ours),
           'dropped', array_agg(objid::int8) filter (where object_type = 'table')),
         array_agg(objid) filter (where object_type = 'table column' and tag not like 'ALTER %'), array_agg(object_type)
  into note, touched, kinds
  from pg_event_trigger_dropped_objects(), lateral (
    select object_type like 'publication%' and object_identity ~ '(^| in publication )walback_(changes(_\d+)?|inserts)$'
           or object_type = 'trigger' and starts_with(object_identity, 'walback_attribution_')) o(ours)
  where not is_temporary and schema_name is distinct from 'walback';
  if 'default acl' = any(kinds) then
    units := walback.address('pg_default_acl', 0) || array(
      select walback.address('pg_namespace', n.oid) from pg_event_trigger_dropped_objects(), pg_namespace n
      where object_type = 'default acl' and nspname = address_names[2]::name);
  end if;
  if 'publication' = any(kinds) or tag = 'ALTER PUBLICATION' or 'trigger' = any(kinds) and tag in ('DROP TRIGGER', 'DROP FUNCTION') then
    -- A partition's copy of a trigger is a facet of that partition.
    touched := touched || walback.families(array(
      select t.oid from pg_event_trigger_dropped_objects(), walback.user_tables t
      where (t.nspname, t.relname) = (address_names[1]::name, address_names[2]::name)
        and (object_type = 'publication relation' or object_type = 'trigger' and not original and not normal)));
  end if;
  if kinds && '{publication, publication namespace}' then
    touched := touched || walback.tables_affected_by(null);
  end if;
  if note -> 'names' = 'null' and units is null and tag <> 'ALTER PUBLICATION' then
    note := null;
  end if;
end $$;

create or replace function walback.end_effects(tag text, words text, out note jsonb, out units jsonb[], out touched oid[], out fresh oid[])
language plpgsql as $$
declare
  amended oid[];
begin
  select jsonb_build_object(
           'names', array_agg(distinct object_identity) filter (where object_identity is not null),
           'unmodelled', jsonb_agg(distinct jsonb_build_array(0, concat_ws(' ', lower(object_type), object_identity))) filter (where case
             when tag in ('GRANT', 'REVOKE', 'DROP OWNED') then object_type = 'LARGE OBJECT'
             when tag = 'ALTER DEFAULT PRIVILEGES' or in_extension then false
             when tag = 'ALTER EXTENSION' then words !~* '\mset\s+schema\M'
             else unit is null or tag = 'ALTER USER MAPPING'
               or tag in ('ALTER SERVER', 'ALTER FOREIGN DATA WRAPPER', 'ALTER FOREIGN TABLE') and walback.showable() is null
               or unit ->> 0 = 'pg_extension'::regclass::oid::text and object_type <> 'extension' end),
           'in_extension', bool_or(in_extension)),
         array_agg(distinct unit) filter (where unit is not null),
         array_agg(objid) filter (where command_tag in ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO')
                                  or objid::text = current_setting('walback.made_logged', true)
                                  -- Another event trigger may alter a table before we hear of its making.
                                  or command_tag = 'ALTER TABLE' and (select age(xmin) <= 0 from pg_attribute where (attrelid, attnum) = (objid, -1)))
  into note, units, fresh
  from pg_event_trigger_ddl_commands(), lateral (select case when objid is not null then walback.unit_of(classid, objid) end offset 0) u(unit)
  where coalesce(schema_name, '') not in ('walback', 'pg_temp') and strpos(coalesce(object_identity, ''), ' on pg_temp') = 0
    and (not in_extension or object_type in ('table', 'schema'));
  if tag in ('GRANT', 'REVOKE', 'DROP OWNED') then
    units := walback.units_granted(case when tag <> 'DROP OWNED' then words end);
  elsif tag = 'ALTER TYPE' and words ~* '\mattribute\M' then
    -- It rebuilds the checks of domains that read the attribute.
    units := units || array(select walback.address('pg_type', contypid) from pg_constraint where contypid >= 16384 and age(xmin) <= 0);
  elsif tag = 'ALTER DEFAULT PRIVILEGES' then
    units := array(select walback.address('pg_namespace', oid) from pg_namespace
                   where (words is null or words ~* '\mu&"') and walback.is_users(walback.address('pg_namespace', oid))
                   union select walback.address('pg_namespace', unnest(walback.schemas_in(substring(words from '(?i)\min\s+schema\M(.*)'))))
                   union select walback.address('pg_default_acl', 0) where coalesce(words !~* '\min\s+schema\M' or words ~ ';\s*\S', true));
  end if;
  if tag = 'REINDEX' or coalesce(units, '{}') = '{}' and note -> 'names' = 'null' and note -> 'unmodelled' = 'null' then
    note := null;
    return;
  end if;
  touched := walback.tables_touched(tag, words);
  if tag = 'ALTER TABLE' then
    if cardinality(units) = 1 and walback.alters_only_columns((units[1] ->> 1)::oid, words) then
      units := '{}';
      amended := touched;
    end if;
  elsif tag = 'ALTER TYPE' and words ~* '\madd\s+value\M' and words !~ ';\s*\S' then
    amended := touched;
  end if;
  if amended is not null then
    note := note || jsonb_build_object('amended', amended::int8[]);
    -- Of all changes to columns, only a generated one can stand in the way of protection.
    touched := case when words ~* '\mgenerated\M' or fresh is not null then touched end;
  end if;
end $$;

-- A table's sequences follow its owner and schema, and a change of type rebuilds the foreign keys to it.
create or replace function walback.units_of_tables(rels oid[], words text) returns jsonb[] language plpgsql as $$
declare
  related oid[] := rels || array(select seqrelid from pg_sequence where seqrelid = any(walback.dependents('pg_class', 'pg_class', rels)));
begin
  if words ~* '\mtype\M' then
    related := related || array(select conrelid from pg_constraint
                                where oid = any(walback.dependents('pg_constraint', 'pg_class', rels)) and contype = 'f' and age(xmin) <= 0);
  end if;
  return array(select walback.address('pg_class', oid) from pg_class
               where oid = any(related) and relkind in ('r', 'p', 'f', 'S') and relpersistence <> 't' and oid >= 16384
                 and relnamespace <> 'walback'::regnamespace);
end $$;
