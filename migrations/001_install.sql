-- The `walback` schema. It holds no table: a table would be published by someone's FOR ALL TABLES publication
-- and stall its subscriber. Everything is said through signed logical messages.

create schema walback;
comment on schema walback is 'Installed by `walback init`; remove it with `walback uninstall`';

create function walback.version() returns int language sql as 'select 1';

-- `init` replaces this with the slot's name and the tables to protect.
create function walback.settings() returns jsonb language sql as $$ select '{}'::jsonb $$;

create function walback.current_secret() returns bytea language plpgsql as $$
begin
  return (select key from walback.secret);
exception when undefined_table or object_not_in_prerequisite_state then
  return null;
end $$;

-- A materialized view is private, unpublished and absent from dumps. It keeps its value when it is refreshed.
create materialized view walback.secret as
select coalesce(walback.current_secret(),
                (select string_agg(uuid_send(gen_random_uuid()), '') from generate_series(1, 4))) as key;

-- Any role can emit a message with our prefix. The transaction id in the signature stops a replay.
create function walback.sign(payload bytea) returns bytea language sql as $$
  select sha256(substr(key, 1, 32) || sha256(substr(key, 33) || int8send(pg_current_xact_id()::text::int8) || payload))
  from walback.secret
$$;

create function walback.emit(note jsonb) returns void language plpgsql as $$
declare
  payload bytea := convert_to(note::text, 'UTF8');
begin
  perform pg_logical_emit_message(true, 'walback', walback.sign(payload) || payload);
end $$;

create view walback.user_tables as
select c.oid, n.nspname, c.relname, c.relkind, c.relpersistence, c.relreplident
from pg_class c join pg_namespace n on n.oid = c.relnamespace
where c.relkind in ('r', 'p') and c.relpersistence <> 't' and c.oid >= 16384
  and n.nspname not in ('walback', 'pg_catalog', 'information_schema');

create function walback.lineage(rel oid) returns oid[] language sql stable as $$
  select rel || array(select relid::oid from pg_partition_ancestors(rel) where relid <> rel)
$$;

-- The publications of others that send this table's updates or deletes.
create function walback.other_publications(rel oid) returns setof pg_publication language plpgsql stable as $$
declare
  by_schema oid[] := '{}';
begin
  if current_setting('server_version_num')::int >= 150000 then
    by_schema := array(select pnpubid from pg_publication_namespace
                       where pnnspid in (select relnamespace from pg_class where oid = any(walback.lineage(rel))));
  end if;
  return query
  select * from pg_publication p
  where p.pubname not in ('walback_inserts', 'walback_changes') and (p.pubupdate or p.pubdelete)
    and (p.puballtables or p.oid = any(by_schema)
         or exists (select from pg_publication_rel r where r.prpubid = p.oid and r.prrelid = any(walback.lineage(rel))));
end $$;

-- Why protecting this table is unwanted, impossible, or would make the application's writes fail.
create function walback.obstacle(rel oid) returns text language plpgsql stable as $$
declare
  scope jsonb := walback.settings() -> 'scope';
  family oid[] := walback.lineage(rel);
  culprit text;
begin
  if scope -> 'schemas' <> '[]'
     and not exists (select from walback.user_tables t where t.oid = any(family) and scope -> 'schemas' ? t.nspname)
     or exists (select from walback.user_tables t, jsonb_array_elements(scope -> 'excluded') e
                where t.oid = any(family) and t.nspname like e ->> 'schema' and t.relname like e ->> 'table') then
    return 'excluded';
  end if;
  if (select relpersistence = 'u' from pg_class where oid = rel) then
    return 'it is unlogged';
  end if;
  -- to_jsonb reads columns that only newer servers have.
  select p.pubname into culprit from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
  where r.prrelid = any(family) and (p.pubupdate or p.pubdelete) and to_jsonb(r) ->> 'prattrs' is not null;
  if found then
    return format('publication %I lists its columns, which rules out REPLICA IDENTITY FULL', culprit);
  end if;
  select attname into culprit from pg_attribute where attrelid = rel and attgenerated = 'v' and not attisdropped;
  if found then
    return format('its column %I is virtual, which rules out REPLICA IDENTITY FULL', culprit);
  end if;
  if exists (select from pg_attribute where attrelid = rel and attgenerated = 's' and not attisdropped) then
    select pubname into culprit from walback.other_publications(rel) p where to_jsonb(p) ->> 'pubgencols' = 'n';
    if found then
      return format('publication %I leaves out its generated columns, which rules out REPLICA IDENTITY FULL', culprit);
    end if;
  end if;
  return null;
end $$;

create function walback.listing(rel oid) returns oid language sql stable as $$
  select r.oid from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
  where r.prrelid = rel and p.pubname = 'walback_changes'
$$;

-- The table's listing, provided that every change to it really is sent with whole images.
create function walback.membership(rel oid) returns oid language sql stable as $$
  select r.oid from pg_publication_rel r join pg_publication p on p.oid = r.prpubid join pg_class c on c.oid = r.prrelid
  where r.prrelid = rel and p.pubname = 'walback_changes' and p.pubupdate and p.pubdelete and c.relreplident = 'f'
    and to_jsonb(r) ->> 'prqual' is null and to_jsonb(r) ->> 'prattrs' is null
    and exists (select from pg_publication where pubname = 'walback_inserts' and pubinsert and pubtruncate)
$$;

-- A type and all the types that its values are made of.
create function walback.types_within(outermost oid) returns setof oid language sql stable as $$
  with recursive reached(typ) as (
    select outermost
    union
    select part.typ from reached join pg_type t on t.oid = reached.typ, lateral (
      select t.typbasetype union all select t.typelem
      union all select rngsubtype from pg_range where t.oid in (rngtypid, rngmultitypid)
      union all select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0
    ) part(typ) where part.typ >= 16384)
  select typ from reached
$$;

create function walback.type_facts(outermost oid) returns jsonb language sql stable as $$
  select coalesce(jsonb_agg(fact order by fact collate "C"), '[]') from walback.types_within(outermost) typ, lateral (
    select format('label %s %s', oid, enumlabel) from pg_enum where enumtypid = typ
    union all
    select format('fields %s %s', typ, array_agg(attnum || ':' || atttypid order by attnum))
    from pg_type t join pg_attribute on attrelid = t.typrelid and attnum > 0 and not attisdropped
    where t.oid = typ having count(*) > 0
  ) facts(fact)
$$;

-- The unique index that tells the table's rows apart, if it has one.
create function walback.key_index(rel oid) returns oid language sql stable as $$
  select i.indexrelid from pg_index i
  where i.indrelid = rel and i.indisunique and not i.indisexclusion and i.indisvalid
    and i.indpred is null and i.indexprs is null
    and not exists (select from pg_attribute a where a.attrelid = rel and a.attnum = any(i.indkey[0:i.indnkeyatts - 1])
                    and (not a.attnotnull or a.attgenerated <> ''))
  order by i.indisprimary desc, i.indimmediate desc, i.indexrelid limit 1
$$;

create function walback.describe(rels oid[]) returns jsonb language plpgsql stable
set datestyle = iso set intervalstyle = postgres set extra_float_digits = 3 set timezone = 'UTC'
set bytea_output = hex set lc_monetary = 'C' set jit = off as $$
begin
  return (
    select coalesce(jsonb_agg(jsonb_build_object(
      'oid', t.oid::int8, 'schema', t.nspname, 'name', t.relname, 'partitioned', t.relkind = 'p',
      'root', coalesce(pg_partition_root(t.oid)::oid, t.oid)::int8,
      'parents', array(select inhparent::int8 from pg_inherits where inhrelid = t.oid order by inhseqno),
      'partition_columns', array(
        select a.attname from pg_depend d join pg_attribute a on (a.attrelid, a.attnum) = (d.objid, d.objsubid)
        where (d.classid, d.objid, d.refobjid, d.deptype) = ('pg_class'::regclass, t.oid, t.oid, 'i')
        order by a.attnum),
      'columns', array(
        select jsonb_build_object(
          'number', attnum, 'name', attname, 'type_id', atttypid::int8, 'generated', attgenerated <> '',
          'type_facts', case when atttypid >= 16384 then walback.type_facts(atttypid) else '[]' end,
          'missing', case when atthasmissing then array_to_string(attmissingval, '') end)
        from pg_attribute where attrelid = t.oid and attnum > 0 and not attisdropped order by attnum),
      'key', (select jsonb_build_object('index', indexrelid::int8, 'columns', indkey[0:indnkeyatts - 1],
                                        'deferrable', not indimmediate)
              from pg_index where indexrelid = (select walback.key_index(t.oid))),
      'cascades', array(
        select jsonb_build_object('parent', confrelid::int8, 'columns', conkey) from pg_constraint
        where conrelid = t.oid and contype = 'f' and confdeltype = 'c' and conparentid = 0 order by oid),
      'membership', walback.membership(t.oid)::int8, 'obstacle', walback.obstacle(t.oid)) order by t.oid), '[]')
    from walback.user_tables t where t.oid = any(rels));
end $$;

-- Journals the definition of every table.
create function walback.announce() returns void language sql as $$
  select walback.emit(jsonb_build_object('schema', jsonb_build_object(
    'complete', true, 'tables', walback.describe(array(select oid from walback.user_tables)))))
$$;

-- Keeps the event trigger from reporting our own statements, until the transaction or the trigger ends.
-- Only we can compute the value, so nobody else can hide a statement this way.
create function walback.silence() returns void language sql as $$
  select set_config('walback.silent', walback.sign('silent')::text, true)
$$;

-- A replica identity other than DEFAULT is remembered in a view, so that it can be put back.
create function walback.remember_identity(rel oid, identity "char") returns void language plpgsql as $$
begin
  if to_regclass('walback.identity_' || rel) is not null then
    execute format('drop view walback.%I', 'identity_' || rel);
  end if;
  if identity <> 'd' then
    execute format('create view walback.%I as select %L::text as relation, %L::text as identity, %L::name as index',
      'identity_' || rel, rel::regclass, identity,
      (select relname from pg_index join pg_class on oid = indexrelid where indrelid = rel and indisreplident));
  end if;
end $$;

-- FULL comes first: a listed table without a replica identity rejects UPDATE and DELETE.
create function walback.enrol(rel oid) returns void language plpgsql as $$
declare
  identity "char";
begin
  execute format('lock table only %s in access exclusive mode', rel::regclass);
  identity := (select relreplident from pg_class where oid = rel);
  if walback.listing(rel) is not null then
    execute format('alter publication walback_changes drop table only %s', rel::regclass);
  elsif identity <> 'f' or to_regclass('walback.identity_' || rel) is null then
    perform walback.remember_identity(rel, identity);
  end if;
  execute format('alter table only %s replica identity full', rel::regclass);
  execute format('alter publication walback_changes add table only %s', rel::regclass);
end $$;

-- Listing a table locks the publication until commit. Waiting for that would make one CREATE TABLE queue behind
-- another, or deadlock with it, so a table that cannot be listed at once is left for `serve` to enrol.
create function walback.enrol_at_once(rel oid) returns void language plpgsql set lock_timeout = '1ms' as $$
begin
  perform walback.enrol(rel);
exception when others then
  null;
end $$;

-- A restored dump has the views under the OIDs of the database that it came from.
create function walback.adopt_identities() returns void language plpgsql as $$
declare
  stale name;
  rel oid;
begin
  for stale in select relname from pg_class where relnamespace = 'walback'::regnamespace and relname like 'identity\_%'
               and not exists (select from walback.user_tables t where 'identity_' || t.oid = pg_class.relname) loop
    execute format('select to_regclass(relation) from walback.%I', stale) into rel;
    if rel is not null and to_regclass('walback.identity_' || rel) is null then
      execute format('alter view walback.%I rename to %I', stale, 'identity_' || rel);
    end if;
  end loop;
end $$;

create function walback.withdraw(rel oid) returns void language plpgsql as $$
declare
  identity text := 'd';
  index name;
begin
  execute format('lock table only %s in access exclusive mode', rel::regclass);
  execute format('alter publication walback_changes drop table only %s', rel::regclass);
  if to_regclass('walback.identity_' || rel) is not null then
    execute format('select identity, index from walback.%I', 'identity_' || rel) into identity, index;
    perform walback.remember_identity(rel, 'd');
  end if;
  if identity = 'i' and not exists (
      select from pg_index join pg_class on oid = indexrelid where indrelid = rel and relname = index) then
    identity := 'd';
  end if;
  -- A keyless table that someone else has come to publish now depends on FULL.
  if identity = 'f' or (select relreplident <> 'f' from pg_class where oid = rel)
     or identity <> 'i' and exists (select from walback.other_publications(rel))
        and not exists (select from pg_index where indrelid = rel and indisprimary and indimmediate) then
    return;
  end if;
  execute format('alter table only %s replica identity %s', rel::regclass,
    case identity when 'd' then 'default' when 'n' then 'nothing' else format('using index %I', index) end);
end $$;

-- Withdraws from a table that protection would now harm. Staying would fail the application's writes, so this
-- keeps trying, but never lets them queue behind it for long. What it cannot do is left to `serve`.
create function walback.withdraw_politely(rel oid) returns void language plpgsql
set lock_timeout = '200ms' set client_min_messages = warning as $$
begin
  for attempt in 1..50 loop
    begin
      perform walback.withdraw(rel);
      return;
    exception
      when lock_not_available or deadlock_detected then perform pg_sleep(0.2);
      when object_in_use then exit;
    end;
  end loop;
  raise warning 'walback cannot withdraw from % now, so its updates and deletes may fail', rel::regclass
    using hint = 'A running `walback serve` withdraws just after this transaction; otherwise run `walback init`.';
end $$;

-- The tables whose definitions the command that just ended may have changed.
create function walback.tables_touched(tag text) returns oid[] language plpgsql as $$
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
        union select t.oid from pg_class t join pg_type y on y.oid = t.reloftype where c.objid in (y.oid, y.typrelid));
    elsif c.classid = 'pg_class'::regclass then
      touched := touched || coalesce((select indrelid from pg_index where indexrelid = c.objid), c.objid);
      -- Only the parent is reported when a command recurses, attaches or detaches; the locks name the others.
      if tag = 'ALTER TABLE' and (select relhassubclass or relkind = 'p' from pg_class where oid = c.objid) then
        touched := touched || array(select relation from pg_locks
          where pid = pg_backend_pid() and locktype = 'relation' and mode = 'AccessExclusiveLock');
      end if;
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

create function walback.report(event text, tag text) returns void language plpgsql as $$
declare
  objects text[];
  touched oid[] := '{}';
  fresh oid[] := '{}';
  dropped oid[] := '{}';
  rewritten oid[] := '{}';
  rel oid;
  statement text := current_query();
begin
  if event = 'table_rewrite' then
    rel := pg_event_trigger_table_rewrite_oid();
    -- The reasons are bits: 1 persistence, 2 a default, 4 a column's type, 8 the access method.
    if pg_event_trigger_table_rewrite_reason() & 1 <> 0 then
      perform set_config('walback.made_logged', rel::text, true);
    end if;
    if pg_event_trigger_table_rewrite_reason() & 6 <> 0 and rel in (select oid from walback.user_tables) then
      objects := array[rel::regclass::text];
      rewritten := array[rel];
    end if;
  elsif event = 'sql_drop' then
    select array_agg(object_identity) filter (where original or normal and object_type in ('table', 'view', 'table column')),
           coalesce(array_agg(objid) filter (where object_type = 'table'), '{}'),
           coalesce(array_agg(objid) filter (where object_type = 'table column'), '{}')
    into objects, dropped, touched
    from pg_event_trigger_dropped_objects() where not is_temporary and schema_name is distinct from 'walback';
    if exists (select from pg_event_trigger_dropped_objects()
               where object_type = 'publication' or tag = 'ALTER PUBLICATION') then
      objects := coalesce(objects, '{}');
      touched := array(select oid from walback.user_tables);
    end if;
  else
    select array_agg(distinct object_identity) filter (where object_identity is not null),
           coalesce(array_agg(objid) filter (where command_tag in ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO')
                                             or objid::text = current_setting('walback.made_logged', true)), '{}')
    into objects, fresh
    from pg_event_trigger_ddl_commands() where coalesce(schema_name, '') !~ '^(walback$|pg_temp)'
      and coalesce(object_identity, '') !~ ' on pg_temp';
    if tag in ('GRANT', 'REVOKE', 'ALTER DEFAULT PRIVILEGES') then
      objects := coalesce(objects, '{}');
    end if;
    if objects is not null then
      touched := walback.tables_touched(tag);
    end if;
    if tag = 'ALTER TABLE' and statement ~* 'replica\s+identity\s+full' then
      perform walback.remember_identity(objid, 'f') from pg_event_trigger_ddl_commands()
      where walback.listing(objid) is not null;
    end if;
  end if;
  if objects is null or tag = 'REINDEX' then
    return;
  end if;

  perform walback.remember_identity(gone, 'd') from unnest(dropped) gone;
  for rel in select oid from walback.user_tables where oid = any(touched) and relkind = 'r' loop
    if walback.listing(rel) is null then
      if rel = any(fresh) and walback.obstacle(rel) is null then
        perform walback.enrol_at_once(rel);
      end if;
    elsif (select relreplident <> 'f' from pg_class where oid = rel) or walback.obstacle(rel) is not null then
      perform walback.withdraw_politely(rel);
    end if;
  end loop;

  perform walback.emit(jsonb_build_object('schema', jsonb_build_object(
    'command', jsonb_build_object(
      'tag', tag, 'objects', objects, 'role', session_user, 'application', current_setting('application_name'),
      'statement', case when statement !~* 'password\s*(=|e?''|u&''|\$)|://[^\s/]*:[^\s/]*@' then left(statement, 2000) end),
    'tables', walback.describe(touched), 'dropped', dropped::int8[], 'rewritten', rewritten::int8[])));
end $$;

-- A restored dump carries this trigger too. It acts only where our slot is, and never fails the user's statement.
create function walback.on_ddl() returns event_trigger language plpgsql security definer
set search_path = pg_catalog, pg_temp set client_min_messages = error set jit = off
set standard_conforming_strings = on as $$
begin
  if not exists (select from pg_replication_slots
                 where slot_name = walback.settings() ->> 'slot' and database = current_database())
     or walback.current_secret() is null
     or current_setting('walback.silent', true) = walback.sign('silent')::text then
    return;
  end if;
  perform walback.silence();
  perform walback.report(tg_event, tg_tag);
  perform set_config('walback.silent', '', true);
exception when others then
  begin
    perform walback.emit(jsonb_build_object('schema', jsonb_build_object('fault', tg_tag || ': ' || sqlerrm)));
  exception when others then
    null;
  end;
end $$;

-- Default privileges may have granted what was just made, the secret included.
do $$
declare
  grantee text;
begin
  for grantee in select 'public' union select a.grantee::regrole::text from pg_default_acl, aclexplode(defaclacl) a
                 where a.grantee not in (0, current_user::regrole) loop
    execute format('revoke all on schema walback from %s', grantee);
    execute format('revoke all on all tables in schema walback from %s', grantee);
    execute format('revoke all on all functions in schema walback from %s', grantee);
  end loop;
end $$;
