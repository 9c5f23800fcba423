-- What a note says of some units: their objects, their catalog rows and their tables.

create or replace function walback.parts(class oid, id oid) returns setof walback.part language plpgsql as $$
declare
  principal jsonb := walback.principal(class, id, 0);
  part walback.part;
begin
  -- Of an extension's members, only those that can hold a user's rows or objects are described.
  if principal <> walback.address(class, id) and class not in ('pg_extension'::regclass, 'pg_namespace'::regclass) then
    for part in select p.* from pg_class c, walback.relation_parts(oid) p where (c.tableoid, oid) = (class, parts.id) and relkind in ('r', 'p', 'S') loop
      if part.id = walback.address(class, id) then
        part.links := coalesce(part.links, '{}') || jsonb_build_object('extension', array[principal]);
      end if;
      return next part;
    end loop;
    return;
  end if;
  case class::regclass::text
    when 'pg_class' then return query select * from walback.relation_parts(id);
    when 'pg_database' then return query select * from walback.database_parts();
    when 'pg_default_acl' then
      return next row('defaults', principal, null, '', walback.default_rights(0) || walback.member_rights(0), '', null, null, null)::walback.part;
    when 'pg_type' then return query select * from walback.type_parts(id);
    when 'pg_namespace' then
      return query select 'schema', walback.address(class, id), null::jsonb, nspname::text,
                          walback.rights(nspacl, 'n', nspowner) || walback.default_rights(id), '', null::jsonb,
                          case when principal <> walback.address(class, id) then jsonb_build_object('extension', array[principal]) end, null::jsonb
                   from pg_namespace where oid = id;
    when 'pg_extension' then
      return query select 'extension', walback.address(class, id), walback.address('pg_namespace', extnamespace), extname::text,
                          jsonb_build_object('version', extversion) || walback.member_rights(id),
                          '', jsonb_build_object('members', (
                            select string_agg(objid::text, ' ' order by objid) from pg_depend
                            where (refclassid, refobjid, deptype) = (class, id, 'e'))), null::jsonb, null::jsonb
                   from pg_extension where oid = id;
    when 'pg_proc' then
      return query select 'function', walback.address(class, id), walback.address('pg_namespace', pronamespace), proname::text,
          walback.rights(proacl, 'f', proowner),
          (to_jsonb(p) - array['oid', 'proname', 'pronamespace', 'proowner', 'proacl'])::text,
          jsonb_build_object('definition', pg_get_functiondef(id), 'arguments', oidvectortypes(proargtypes),
                             'interface', concat(prokind, pg_get_function_arguments(id), pg_get_function_result(id)),
                             'signature', coalesce(a.signature, '[]')::text),
          jsonb_build_object('arguments', a.own), null::jsonb
        from pg_proc p, lateral (
          -- The types that can be renamed are given by their ids, and stand as `?` in the signature.
          select jsonb_agg(case when own is null then format_type(type, null) when t.typelem <> 0 then '?[]' else '?' end order by n),
                 jsonb_agg(own order by n) filter (where own is not null)
          from unnest(proargtypes) with ordinality u(type, n) join pg_type t on t.oid = type, lateral (
            select case when type >= 16384 and t.typtype <> 'm' then walback.unit_of('pg_type'::regclass, type) end) o(unit),
            lateral (select case when unit ->> 0 <> 'pg_extension'::regclass::oid::text then unit end) w(own)
        ) a(signature, own) where oid = id and prokind <> 'a';
      if not found then
        return query select * from walback.other_parts(class, id);
      end if;
    else return query select * from walback.other_parts(class, id);
  end case;
end $$;

-- With a column number other than 0, `unit` stands for the columns that this transaction has written.
-- NULL if it is locked. Printing a definition locks what it mentions, and the exception gives those locks back.
create or replace function walback.objects(unit jsonb) returns jsonb language plpgsql
set datestyle = iso set intervalstyle = postgres set extra_float_digits = 3 set timezone = 'UTC' set bytea_output = hex
set lc_monetary = 'C' set quote_all_identifiers = off set jit = off set plan_cache_mode = force_generic_plan
set lock_timeout = '1ms' as $$
declare
  found_parts jsonb;
begin
  select coalesce(jsonb_agg(jsonb_strip_nulls(jsonb_build_object(
    'kind', p.kind, 'id', p.id, 'unit', jsonb_set(unit, '{2}', '0'), 'parent', p.parent, 'name', p.name, 'stamp', walback.stamp(p.stamp),
    'text', p.text, 'links', p.links - 'needs',
    'facets', jsonb_build_object('comment', (
      select description from pg_description
      where (objoid, classoid, objsubid) = ((p.id ->> 1)::oid, (p.id ->> 0)::oid, (p.id ->> 2)::int))) || coalesce(p.facets, '{}'),
    'uses', coalesce(nullif(p.links -> 'needs', 'null'), '[]') || to_jsonb(array(
      select distinct walback.principal(refclassid, refobjid, refobjsubid)
      from unnest(array[p.id, p.also]) entry, lateral (
        select * from pg_depend where (classid, objid) = ((entry ->> 0)::oid, (entry ->> 1)::oid)
          and objsubid = coalesce((entry ->> 2)::int, objsubid) offset 0) d
      where deptype in ('n', 'a') and refobjid >= 16384 and p.kind not in ('sequence', 'identity', 'view column')
        and refclassid <> 'pg_namespace'::regclass and (p.kind, refclassid) <> ('table', 'pg_class'::regclass)
        and (refclassid, refobjid, refobjsubid) <> ((p.id ->> 0)::oid, (p.id ->> 1)::oid, (p.id ->> 2)::int)
        and (p.kind <> 'table' or walback.principal(refclassid, refobjid, 0) is distinct from p.links -> 'type' -> 0)
      order by 1))))), '[]')
  into found_parts from (
    select * from walback.parts((unit ->> 0)::oid, (unit ->> 1)::oid) where unit -> 2 = '0'
    union all select * from walback.column_parts((select c from pg_class c where oid = (unit ->> 1)::oid), true) where unit -> 2 <> '0') p;
  raise sqlstate 'WB000';
exception when sqlstate 'WB000' or lock_not_available or deadlock_detected then
  return found_parts;
end $$;

do $once$ begin if to_regclass('walback.units') is null then
  create view walback.units as
  select walback.address(class, id) as unit, class, id from (
    select 'pg_namespace'::regclass, oid, oid from pg_namespace
    union all select 'pg_class', oid, relnamespace from pg_class where relkind in ('r', 'p', 'v', 'm', 'S') and oid >= 16384
    union all select 'pg_type', oid, typnamespace from pg_type where typtype in ('e', 'd', 'c', 'r') and oid >= 16384
    union all select 'pg_proc', oid, pronamespace from pg_proc where oid >= 16384
    union all select 'pg_extension', oid, extnamespace from pg_extension where oid >= 16384
  ) u(class, id, schema) join pg_namespace n on n.oid = schema
  where n.nspname !~ '^(walback$|information_schema$|pg_)' or class = 'pg_extension'::regclass;
end if; end $once$;

-- The catalogs of the rarer kinds. Those that not every role or version has are read through their dependencies.
create or replace function walback.other_entries(out class oid, out id oid, out writer xid) returns setof record
language sql stable as $$
  select * from (
    select tableoid, oid, xmin from pg_collation union all select tableoid, oid, xmin from pg_cast
    union all select tableoid, oid, xmin from pg_operator union all select tableoid, oid, xmin from pg_opclass
    union all select tableoid, oid, xmin from pg_opfamily union all select tableoid, oid, xmin from pg_conversion
    union all select tableoid, oid, xmin from pg_language union all select tableoid, oid, xmin from pg_am
    union all select tableoid, oid, xmin from pg_transform union all select tableoid, oid, xmin from pg_ts_config
    union all select tableoid, oid, xmin from pg_ts_dict union all select tableoid, oid, xmin from pg_ts_parser
    union all select tableoid, oid, xmin from pg_ts_template union all select tableoid, oid, xmin from pg_foreign_server
    union all select tableoid, oid, xmin from pg_foreign_data_wrapper
    union all select tableoid, oid, xmin from pg_publication union all select tableoid, oid, xmin from pg_event_trigger
    union all select classid, objid, xmin from pg_depend
      where classid in ('pg_user_mapping'::regclass, to_regclass('pg_catalog.pg_publication_namespace'))
  ) other(class, id, writer) where id >= 16384
$$;

-- It also has some members of extensions, which turn out to be no units.
create or replace function walback.all_units(out unit jsonb, out class oid, out id oid) returns setof record language sql stable as $$
  select unit, class::oid, id from walback.units
  union select walback.address(class, id), class, id from (
    select class, id from walback.other_entries()
    union all select tableoid, oid from pg_class where relkind in ('f', 'r', 'p') and oid >= 16384
    union all select tableoid, oid from pg_type where typtype in ('b', 'p') and typcategory <> 'A' and oid >= 16384
    union all select tableoid, oid from pg_database where datname = current_database()
    union all select 'pg_default_acl'::regclass, 0
  ) other(class, id) where walback.is_users(walback.address(class, id))
$$;

-- A note's account of some units, with the snapshot that it was read under, and with `entries`, which must not be empty. Of the
-- `amended` tables it has the definitions, and as objects only the columns that this transaction has written.
-- It is put together as text, since each operation on a jsonb copies all of it.
create or replace function walback.account_text(units jsonb[], amended oid[], entries jsonb) returns text language plpgsql as $$
declare
  snapshot constant text := pg_current_snapshot();
  read jsonb[] := coalesce(units, '{}');
  parts jsonb[];
  described text;
begin
  if amended <> '{}' then
    read := read || array(
      select walback.address('pg_class', rel, -1) from (select distinct unnest(amended)) t(rel)
      where exists (select from pg_attribute a where attrelid = rel and attnum > 0 and not attisdropped
                    and (age(xmin) <= 0 or atthasdef and (select age(xmin) <= 0 from pg_attrdef where (adrelid, adnum) = (rel, attnum)))));
  end if;
  if read <> '{}' then
    parts := array(select walback.objects(unit) from unnest(read) unit);
    select format('"units": [%s], "unread": [%s], "objects": [%s], "rows": [%s], "roles": %s, ',
      string_agg(whole::text, ', ') filter (where unit = whole or part is null), string_agg(whole::text, ', ') filter (where part is null),
      string_agg(left(substr(part::text, 2), -1), ', ') filter (where part <> '[]'),
      string_agg(format('[%s, %s]', whole, walback.catalog_rows((unit ->> 0)::oid, (unit ->> 1)::oid, unit <> whole)), ', ') filter (where part <> '[]'),
      (select coalesce(jsonb_object_agg(oid, rolname), '{}') from pg_roles where oid = any(array(
        select word::oid
        from (select distinct object -> 'facets' from unnest(parts) one, jsonb_array_elements(one) object) f(facets), jsonb_each_text(facets),
             string_to_table(case when key in ('owner', 'roles') then value else key end, ' ') word
        where case when word ~ '^\d{1,10}$' then word::int8 < 4294967296 end))))
    into described from unnest(read, parts) u(unit, part), jsonb_set(unit, '{2}', '0') whole;
  end if;
  return walback.translatable(format('{%s"snapshot": "%s", "unwatched": %s, "tables": %s, %s', described, snapshot,
    to_json(exists (select from pg_publication where pubname = 'walback_inserts' and not puballtables)),
    walback.describe(amended || array(select (unit ->> 1)::oid from unnest(units) unit where (unit ->> 0)::oid = 'pg_class'::regclass)),
    substr(entries::text, 2)));
end $$;

create or replace function walback.account(units jsonb[]) returns jsonb language plpgsql as $$
begin
  return walback.account_text(units, '{}', '{"complete": false}');
end $$;

-- Journals the definition of everything, with `entries` in the note. That is sent in pieces, each of which the next completes.
create or replace function walback.emit_everything(entries jsonb) returns void language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  snapshot constant text := pg_current_snapshot();
  piece jsonb[];
begin
  for piece in select array_agg(unit) from (
                 select unit, row_number() over () from (
                   select unit from walback.all_units() union select walback.address('pg_class', oid) from walback.user_tables) u) numbered(unit, n)
               group by n / 100 loop
    perform walback.send(walback.signed(format('{"schema": %s}', walback.account_text(piece, '{}', '{"piece": true}'))));
  end loop;
  perform walback.emit(jsonb_build_object('schema', walback.account('{}') || entries || jsonb_build_object('complete', true, 'snapshot', snapshot)));
end $$;

create or replace function walback.announce(as_before pg_lsn = null) returns void language sql as $$
  select walback.emit_everything(jsonb_build_object('as_before', as_before))
$$;

-- The same where protection has had no break. What an open migration has locked keeps the definition that it has.
create or replace function walback.recheck() returns void language sql as $$
  select walback.emit_everything('{"recheck": true}')
$$;
