-- Tables: their definitions, and whether they can be protected. None of this writes.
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

-- Definitions are journaled in UTF-8. This names each character that has no equivalent there, and no repair replays it.
create or replace function walback.translatable(text text) returns text language plpgsql stable as $$
declare
  piece text;
begin
  if getdatabaseencoding() = 'UTF8' then
    return text;
  end if;
  -- SQL_ASCII has bytes for characters, of which a run may be UTF-8.
  for piece in select run[1] from regexp_matches(text, case getdatabaseencoding() when 'SQL_ASCII' then '[^\x01-\x7f]+' else '[^\x01-\x7f]' end, 'g') run
               group by 1 loop
    begin
      perform convert_to(piece, 'UTF8');
    exception when untranslatable_character or character_not_in_repertoire then
      text := regexp_replace(text, case getdatabaseencoding() when 'SQL_ASCII' then '(?<![^\x01-\x7f])' || piece || '(?![^\x01-\x7f])' else piece end,
                             format('<untranslatable %s>', encode(convert_to(piece, getdatabaseencoding()), 'hex')), 'g');
    end;
  end loop;
  return text;
end $$;

-- A protected table is listed in one of these.
create or replace function walback.lists_tables(publication name) returns bool language sql immutable as $$
  select starts_with(publication, 'walback_changes')
$$;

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
  where p.pubname <> 'walback_inserts' and not walback.lists_tables(p.pubname) and (p.pubupdate or p.pubdelete)
    and (p.puballtables or p.oid = any(by_schema)
         or exists (select from pg_publication_rel r where r.prpubid = p.oid and r.prrelid = any(walback.lineage(rel))));
end $$;

-- What is remembered of a table: the `pattern` that excludes it, which so follows it through a rename or a DETACH, and the
-- replica `identity` and `index` that it gets back when protection ends. protection.sql says how it is kept.
create or replace function walback.table_note(rel oid) returns jsonb language plpgsql stable as $$
declare
  domain constant oid := to_regtype(format('%s.table_notes', 'walback'));
  note jsonb := (select description from pg_constraint k join pg_description on (objoid, classoid) = (k.oid, k.tableoid)
                 where (conrelid, contypid, conname) = (0, domain, ('table_' || rel)::name));
begin
  return case when note ->> 'domain' = domain::text then note end;
end $$;

-- The pattern that excludes the table or one above it, if one does.
create or replace function walback.exclusion(rel oid) returns jsonb language plpgsql stable as $$
declare
  family oid[] := array(with recursive above(id) as (select rel union select inhparent from pg_inherits join above on inhrelid = id)
                        table above);
begin
  return (select pattern from walback.user_tables t, jsonb_array_elements(walback.settings() #> '{scope,excluded}') pattern
          where t.oid = any(family) and (t.nspname like pattern ->> 'schema' and t.relname like pattern ->> 'table'
                                         or walback.table_note(t.oid) -> 'pattern' = pattern) limit 1);
end $$;

-- Why protecting this table is unwanted, impossible, or would make the application's writes fail.
create or replace function walback.obstacle(rel oid) returns text language plpgsql stable as $$
declare
  scope constant jsonb := walback.settings() -> 'scope';
  t record;
  culprit text;
begin
  if scope -> 'schemas' <> '[]' then
    if not exists (select from walback.user_tables u where u.oid = any(walback.lineage(rel)) and scope -> 'schemas' ? u.nspname) then
      return 'excluded';
    end if;
  end if;
  if scope -> 'excluded' <> '[]' and walback.exclusion(rel) is not null then
    return 'excluded';
  end if;
  select relpersistence, relowner, (select pubowner from pg_publication where pubname = 'walback_changes'),
         (select attname from pg_attribute where attrelid = rel and attnum > 0 and attgenerated = 'v' and not attisdropped limit 1) as virtual,
         exists (select from pg_publication where pubname < 'walback_changes' or pubname > 'walback_changes_z' and pubname <> 'walback_inserts') as has_others
  into t from pg_class where oid = rel;
  if t.relpersistence = 'u' then
    return 'it is unlogged';
  elsif not pg_has_role(t.pubowner, t.relowner, 'usage') and walback.listing(rel) is null then
    return format('it belongs to %s, and %s does not have that role''s rights', t.relowner::regrole, t.pubowner::regrole);
  elsif t.has_others then
    -- to_jsonb reads columns that only newer servers have.
    select p.pubname into culprit from unnest(walback.lineage(rel)) member join pg_publication_rel r on r.prrelid = member
    join pg_publication p on p.oid = r.prpubid where (p.pubupdate or p.pubdelete) and to_jsonb(r) ->> 'prattrs' is not null;
    if found then
      return format('publication %I lists its columns, which rules out REPLICA IDENTITY FULL', culprit);
    end if;
  end if;
  if t.virtual is not null then
    return format('its column %I is virtual, which rules out REPLICA IDENTITY FULL', t.virtual);
  elsif t.has_others then
    select pubname into culprit from walback.other_publications(rel) p where to_jsonb(p) ->> 'pubgencols' = 'n'
      and exists (select from pg_attribute where attrelid = rel and attgenerated = 's' and not attisdropped);
    if found then
      return format('publication %I leaves out its generated columns, which rules out REPLICA IDENTITY FULL', culprit);
    end if;
  end if;
  return null;
end $$;

-- Whether queries read the catalog as it was when the transaction began. Commands act on it as it is.
create or replace function walback.has_old_snapshot() returns bool language sql stable as $$
  select current_setting('transaction_isolation') in ('repeatable read', 'serializable')
$$;

create or replace function walback.listing(rel oid) returns oid language plpgsql stable as $$
begin
  return (select min(r.oid::int8) from pg_publication_rel r
          where r.prrelid = rel and walback.lists_tables((select pubname from pg_publication where oid = r.prpubid)));
end $$;

-- The publications of ours that list the table, whatever the snapshot shows.
create or replace function walback.listed_in(rel oid) returns setof pg_publication language plpgsql as $$
declare
  publication pg_publication;
begin
  if not walback.has_old_snapshot() then
    return query select p.* from pg_publication_rel join pg_publication p on p.oid = prpubid where prrelid = rel and walback.lists_tables(pubname);
    return;
  end if;
  for publication in select * from pg_publication where walback.lists_tables(pubname) loop
    begin
      perform pg_get_object_address('publication relation', (pg_identify_object_as_address('pg_class'::regclass, rel, 0)).object_names,
                                    array[publication.pubname]);
      return next publication;
      return;
    exception when undefined_object or wrong_object_type or insufficient_privilege then
      null;
    end;
  end loop;
end $$;

-- The table's listing, provided that every change to it really is sent with whole images.
create or replace function walback.membership(rel oid) returns oid language plpgsql stable as $$
begin
  return (select min(r.oid::int8) from pg_publication_rel r, to_jsonb(r) entry
          where r.prrelid = rel and entry ->> 'prqual' is null and entry ->> 'prattrs' is null
            and (select walback.lists_tables(pubname) and pubinsert and pubupdate and pubdelete and pubtruncate from pg_publication where oid = r.prpubid)
            and (select relreplident = 'f' from pg_class where oid = rel)
            and (select pubinsert and pubtruncate from pg_publication where pubname = 'walback_inserts'));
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
    select walback.translatable(coalesce(jsonb_agg(jsonb_build_object(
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
      'listed', p.name is not null, 'in_spare', p.name > 'walback_changes' is true,
      'membership', walback.membership(t.oid)::int8, 'obstacle', walback.obstacle(t.oid)) order by t.oid), '[]')::text)::jsonb
    from walback.user_tables t, lateral (
      select max(pubname::text) from pg_publication_rel r, lateral (select pubname from pg_publication where oid = r.prpubid offset 0) own
      where prrelid = t.oid and walback.lists_tables(pubname)) p(name)
    where t.oid = any(rels));
end $$;
