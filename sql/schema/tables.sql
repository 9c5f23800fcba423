-- Tables: their definitions, and their protection.
--
-- What the event trigger calls is in PL/pgSQL even where it is one query: a SQL function is planned anew each time.

-- `init` replaces this with the slot's name and the tables to protect.
do $once$ begin if to_regproc('walback.settings') is null then
  create function walback.settings() returns jsonb language sql as $$ select '{}'::jsonb $$;
end if; end $once$;

do $once$ begin if to_regclass('walback.user_tables') is null then
  create view walback.user_tables as
  select c.oid, n.nspname, c.relname, c.relkind, c.relpersistence, c.relreplident
  from pg_class c join pg_namespace n on n.oid = c.relnamespace
  where c.relkind in ('r', 'p') and c.relpersistence <> 't' and c.oid >= 16384
    and n.nspname not in ('walback', 'pg_catalog', 'information_schema');
end if; end $once$;

create or replace function walback.lineage(rel oid) returns oid[] language plpgsql stable as $$
begin
  return (select rel || array(select relid::oid from pg_partition_ancestors(rel) where relid <> rel));
end $$;

-- The publications of others that send this table's updates or deletes.
create or replace function walback.other_publications(rel oid) returns setof pg_publication language plpgsql stable as $$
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

-- An exclusion follows its table through a rename or a DETACH. The comment of a view has the pattern that took the table
-- in, the table's name, and the view's own OID, which differs in a restored dump.
create or replace function walback.exclusion_note(rel oid) returns jsonb language plpgsql stable as $$
declare
  view oid := to_regclass('walback.excluded_' || rel);
  note jsonb := obj_description(view, 'pg_class');
begin
  return case when note ->> 'view' = view::text then note end;
end $$;

-- The pattern that excludes the table or one above it, if one does.
create or replace function walback.exclusion(rel oid) returns jsonb language plpgsql stable as $$
declare
  family oid[] := array(with recursive above(id) as (select rel union select inhparent from pg_inherits join above on inhrelid = id)
                        table above);
begin
  return (select pattern from walback.user_tables t, jsonb_array_elements(walback.settings() #> '{scope,excluded}') pattern
          where t.oid = any(family) and (t.nspname like pattern ->> 'schema' and t.relname like pattern ->> 'table'
                                         or walback.exclusion_note(t.oid) -> 'pattern' = pattern) limit 1);
end $$;

create or replace function walback.note_exclusion(rel oid, pattern jsonb) returns void language plpgsql as $$
declare
  view text := 'walback.excluded_' || rel;
  note jsonb;
begin
  if pattern is null then
    if to_regclass(view) is not null then
      execute 'drop view ' || view;
    end if;
    return;
  elsif to_regclass(view) is null then
    execute format('create view %1$s as select; alter view %1$s owner to %2$s', view,
                   (select proowner::regrole from pg_proc where oid = 'walback.note_exclusion'::regproc));
  end if;
  note := jsonb_build_object('pattern', pattern, 'relation', rel::regclass::text, 'view', to_regclass(view)::oid::text);
  if note is distinct from walback.exclusion_note(rel) then
    execute format('comment on view %s is %L', view, note);
  end if;
end $$;

-- Brings every note up to date. `given` has a pattern, or null, for the tables of which `init` knows better.
create or replace function walback.follow_exclusions(given jsonb) returns void language plpgsql as $$
declare
  stale record;
  known jsonb := '{}';
begin
  for stale in select oid::regclass as view, obj_description(oid, 'pg_class')::jsonb as note
               from pg_class where relnamespace = 'walback'::regnamespace and relname like 'excluded\_%' loop
    if stale.note ->> 'view' is distinct from stale.view::oid::text then
      known := known || jsonb_build_object(coalesce(to_regclass(stale.note ->> 'relation')::oid, 0), stale.note -> 'pattern');
      execute 'drop view ' || stale.view;
    end if;
  end loop;
  perform walback.note_exclusion(t.oid, nullif(value, 'null')) from jsonb_each(known || given), walback.user_tables t where t.oid = key::oid;
  perform walback.note_exclusion(oid, walback.exclusion(oid)) from walback.user_tables;
end $$;

-- Why protecting this table is unwanted, impossible, or would make the application's writes fail.
create or replace function walback.obstacle(rel oid) returns text language plpgsql stable as $$
declare
  scope jsonb := walback.settings() -> 'scope';
  family oid[] := walback.lineage(rel);
  culprit text;
begin
  if scope -> 'schemas' <> '[]'
     and not exists (select from walback.user_tables t where t.oid = any(family) and scope -> 'schemas' ? t.nspname)
     or scope -> 'excluded' <> '[]' and walback.exclusion(rel) is not null then
    return 'excluded';
  end if;
  if (select relpersistence = 'u' from pg_class where oid = rel) then
    return 'it is unlogged';
  end if;
  select format('it belongs to %s, and %s does not have that role''s rights', relowner::regrole, pubowner::regrole) into culprit
  from pg_class c, pg_publication
  where c.oid = rel and pubname = 'walback_changes' and not pg_has_role(pubowner, relowner, 'usage') and walback.listing(rel) is null;
  if found then
    return culprit;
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

create or replace function walback.listing(rel oid) returns oid language plpgsql stable as $$
begin
  return (select r.oid from pg_publication_rel r join pg_publication p on p.oid = r.prpubid
          where r.prrelid = rel and p.pubname = 'walback_changes');
end $$;

-- The table's listing, provided that every change to it really is sent with whole images.
create or replace function walback.membership(rel oid) returns oid language plpgsql stable as $$
begin
  return (select r.oid from pg_publication_rel r join pg_publication p on p.oid = r.prpubid join pg_class c on c.oid = r.prrelid
          where r.prrelid = rel and p.pubname = 'walback_changes' and p.pubupdate and p.pubdelete and c.relreplident = 'f'
            and to_jsonb(r) ->> 'prqual' is null and to_jsonb(r) ->> 'prattrs' is null
            and exists (select from pg_publication where pubname = 'walback_inserts' and pubinsert and pubtruncate
                        and (puballtables or p.pubinsert and p.pubtruncate)));
end $$;

-- A type and all the types that its values are made of.
create or replace function walback.types_within(outermost oid) returns setof oid language sql stable as $$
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

create or replace function walback.type_facts(outermost oid) returns jsonb language sql stable as $$
  select coalesce(jsonb_agg(fact order by fact collate "C"), '[]') from walback.types_within(outermost) typ, lateral (
    select format('label %s %s', oid, enumlabel) from pg_enum where enumtypid = typ
    union all
    select format('fields %s %s', typ, array_agg(attnum || ':' || atttypid order by attnum))
    from pg_type t join pg_attribute on attrelid = t.typrelid and attnum > 0 and not attisdropped
    where t.oid = typ having count(*) > 0
  ) facts(fact)
$$;

-- A type with its domains taken off, and whether its values are enum labels or arrays of them.
create or replace function walback.type_form(type oid) returns jsonb language plpgsql stable as $$
declare
  t pg_type := (select t from pg_type t where oid = type);
begin
  if t.typtype = 'd' then
    return walback.type_form(t.typbasetype);
  end if;
  return jsonb_build_object('base', type::int8, 'label', t.typtype = 'e',
                            'labels', case when t.typelem <> 0 then (walback.type_form(t.typelem) ->> 'label')::bool else false end);
end $$;

-- The unique index that tells the table's rows apart, if it has one.
create or replace function walback.key_index(rel oid) returns oid language plpgsql stable as $$
begin
  return (select i.indexrelid from pg_index i
          where i.indrelid = rel and i.indisunique and not i.indisexclusion and i.indisvalid
            and i.indpred is null and i.indexprs is null
            and not exists (select from pg_attribute a where a.attrelid = rel and a.attnum = any(i.indkey[0:i.indnkeyatts - 1])
                            and (not a.attnotnull or a.attgenerated <> ''))
          order by i.indisprimary desc, i.indimmediate desc, i.indexrelid limit 1);
end $$;

create or replace function walback.describe(rels oid[]) returns jsonb language plpgsql stable
set datestyle = iso set intervalstyle = postgres set extra_float_digits = 3 set timezone = 'UTC'
set bytea_output = hex set lc_monetary = 'C' set quote_all_identifiers = off set jit = off as $$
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
          'type_name', format_type(atttypid, atttypmod), 'stamp', concat(xmin, ctid), 'not_null', attnotnull,
          'form', case when atttypid >= 16384 then walback.type_form(atttypid) else jsonb_build_object('base', atttypid::int8) end,
          'type_facts', case when atttypid >= 16384 then walback.type_facts(atttypid) else '[]' end,
          'missing', case when atthasmissing then array_to_string(attmissingval, '') end)
        from pg_attribute where attrelid = t.oid and attnum > 0 and not attisdropped order by attnum),
      'key', (select jsonb_build_object('index', indexrelid::int8, 'columns', indkey[0:indnkeyatts - 1],
                                        'deferrable', not indimmediate)
              from pg_index where indexrelid = (select walback.key_index(t.oid))),
      'cascades', array(
        select jsonb_build_object('parent', confrelid::int8, 'columns', conkey) from pg_constraint
        where conrelid = t.oid and contype = 'f' and confdeltype = 'c' and conparentid = 0 order by oid),
      'naming', case when walback.settings() ->> 'plugin' = 'wal2json' and exists (
                       select from pg_publication where pubname = 'walback_inserts' and not puballtables)
                then (select concat(y.xmin, ' ', n.xmin) from pg_type y join pg_namespace n on n.oid = typnamespace
                      where y.oid = (select reltype from pg_class where oid = t.oid)) end,
      'listed', walback.listing(t.oid) is not null, 'membership', walback.membership(t.oid)::int8, 'obstacle', walback.obstacle(t.oid)) order by t.oid), '[]')
    from walback.user_tables t where t.oid = any(rels));
end $$;

-- Keeps the event trigger from reporting our own statements, until the transaction or the trigger ends.
-- Only we can compute the value, so nobody else can hide a statement this way.
create or replace function walback.silence() returns void language sql as $$
  select set_config('walback.silent', walback.sign('silent')::text, true)
$$;

-- A replica identity other than DEFAULT is remembered in a view, so that it can be put back.
create or replace function walback.remember_identity(rel oid, identity "char") returns void language plpgsql as $$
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

-- A command has chosen a replica identity for a protected table. That is the one it gets when protection ends.
create or replace function walback.keep_full(rel oid, chosen "char") returns void language plpgsql as $$
begin
  perform walback.remember_identity(rel, chosen);
  if chosen <> 'f' then
    execute format('alter table only %s replica identity full', rel::regclass);
  end if;
end $$;

-- FULL comes first: a listed table without a replica identity rejects UPDATE and DELETE.
create or replace function walback.enrol(rel oid) returns void language plpgsql as $$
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
  perform walback.fit_attribution(rel);
end $$;

-- Listing a table locks the publication until commit. Waiting for that would make one CREATE TABLE queue behind
-- another, or deadlock with it, so a table that cannot be listed at once is left for `serve` to enrol.
create or replace function walback.enrol_at_once(rel oid) returns void language plpgsql set lock_timeout = '1ms' as $$
begin
  perform walback.enrol(rel);
exception when others then
  null;
end $$;

-- A restored dump has the views under the OIDs of the database that it came from.
create or replace function walback.adopt_identities() returns void language plpgsql as $$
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

create or replace function walback.withdraw(rel oid) returns void language plpgsql as $$
declare
  identity text := 'd';
  index name;
begin
  execute format('lock table only %s in access exclusive mode', rel::regclass);
  execute format('alter publication walback_changes drop table only %s', rel::regclass);
  perform walback.fit_attribution(rel);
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
create or replace function walback.withdraw_politely(rel oid) returns void language plpgsql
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
