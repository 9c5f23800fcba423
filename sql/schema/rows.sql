-- The catalog's own rows: those of one unit, for the proof, and those of all, to find what no event trigger reported.
--
-- Nothing here knows what a column means. `catalog::classes` does.

-- Each as its catalog's OID and name, the transaction that wrote it, and its columns. Rows that the server derives from
-- another are left out while they are as it makes them, and so are the trees of queries, which are compared as printed.
-- `only_columns` goes with `column_parts` for those that this transaction has written.
create or replace function walback.catalog_rows(class oid, id oid, only_columns bool) returns jsonb language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
  found_rows walback.catalog_row[];
  rel oid := id;
  indexes oid[];
begin
  if only_columns then
    found_rows := row(class, '0', id, '{}')::walback.catalog_row || array(
      select own from pg_attribute a left join pg_attrdef d on (adrelid, adnum) = (attrelid, attnum), lateral (
        select row(a.tableoid, a.xmin, null, to_jsonb(a) - 'attmissingval')::walback.catalog_row
        union all select row(d.tableoid, d.xmin, d.oid, to_jsonb(d) - 'adbin')::walback.catalog_row where d.oid is not null
        union all select row(tableoid, xmin, oid, to_jsonb(r) - 'conbin')::walback.catalog_row from pg_constraint r
          where attnotnull and conrelid = id and contype = 'n' and conkey = array[attnum]) r(own)
      where attrelid = id and attnum > 0 and not attisdropped and (age(a.xmin) <= 0 or age(d.xmin) <= 0));
  elsif class = 'pg_class'::regclass then
    indexes := array(select indexrelid from pg_index where indrelid = id and not walback.is_rebuilding(indexrelid, indisvalid));
    found_rows := array(
      select row(tableoid, xmin, oid, to_jsonb(r))::walback.catalog_row from pg_class r where oid = any(id || indexes)
      union all select row(tableoid, xmin, null, to_jsonb(r))::walback.catalog_row from pg_index r where indexrelid = any(indexes)
      union all select row(tableoid, xmin, null, to_jsonb(r) - 'attmissingval')::walback.catalog_row from pg_attribute r
        where attrelid = id and attnum > 0 and not attisdropped
      union all select row(tableoid, xmin, oid, to_jsonb(r) - 'adbin')::walback.catalog_row from pg_attrdef r where adrelid = id
      union all select row(tableoid, xmin, oid, to_jsonb(r) - 'conbin')::walback.catalog_row from pg_constraint r
        where conrelid = id and contype <> 't' and not walback.is_copy_for_a_parent(conrelid, conparentid)
      union all select row(tableoid, xmin, oid, to_jsonb(r))::walback.catalog_row from pg_trigger r
        where tgrelid = id and (tgenabled <> 'O' or not tgisinternal and tgparentid = 0) and not starts_with(tgname, 'walback_attribution_')
      union all select row(tableoid, xmin, oid, to_jsonb(r) - 'ev_action')::walback.catalog_row from pg_rewrite r where ev_class = id
      union all select row(tableoid, xmin, oid, to_jsonb(r))::walback.catalog_row from pg_policy r where polrelid = id
      union all select row(tableoid, xmin, oid, to_jsonb(r))::walback.catalog_row from pg_statistic_ext r where stxrelid = id
      union all select row(tableoid, xmin, oid, to_jsonb(r))::walback.catalog_row from pg_publication_rel r
        where prrelid = id and oid is distinct from (select walback.listing(id))
      union all select row(tableoid, xmin, null, to_jsonb(r))::walback.catalog_row from pg_inherits r where inhrelid = id and inhdetachpending
      union all select row(tableoid, xmin, null, to_jsonb(r))::walback.catalog_row from pg_partitioned_table r where partrelid = id
      union all select row(tableoid, xmin, null, to_jsonb(r))::walback.catalog_row from pg_sequence r where seqrelid = id
      union all select row(tableoid, xmin, oid, jsonb_build_object('oid', oid))::walback.catalog_row from pg_type
        where oid = (select reltype from pg_class where oid = id));
  elsif class in ('pg_default_acl'::regclass, 'pg_database'::regclass) then
    -- Their rows hold nothing but rights and settings, so only the writers are of use.
    found_rows := array(
      select row(tableoid, xmin, null, '{}')::walback.catalog_row from pg_database where oid = id
      union all select row(tableoid, xmin, null, '{}')::walback.catalog_row from pg_db_role_setting where setdatabase = id and id <> 0
      union all select row(tableoid, xmin, null, '{}')::walback.catalog_row from pg_shdescription where objoid = id
      union all select row(tableoid, xmin, null, '{}')::walback.catalog_row from pg_default_acl where defaclnamespace = id);
  else
    found_rows := array(
      select row(class, writer, id, o - array['prosqlbody', 'fdwoptions', 'srvoptions'])::walback.catalog_row
      from walback.other_row(class, id) where o is not null);
    if class = 'pg_type'::regclass then
      rel := (select typrelid from pg_type where oid = id);
      found_rows := found_rows || array(
        select row(tableoid, xmin, oid, to_jsonb(r))::walback.catalog_row from pg_enum r where enumtypid = id
        union all select row(tableoid, xmin, null, to_jsonb(r))::walback.catalog_row from pg_range r where rngtypid = id
        union all select row(tableoid, xmin, oid, to_jsonb(r))::walback.catalog_row from pg_constraint r where contypid = id
        union all select row(tableoid, xmin, null, to_jsonb(r))::walback.catalog_row from pg_attribute r
          where attrelid = rel and attnum > 0 and not attisdropped);
    elsif class = 'pg_proc'::regclass then
      found_rows := found_rows || array(select row(tableoid, xmin, null, to_jsonb(r))::walback.catalog_row from pg_aggregate r where aggfnoid = id);
    elsif class = 'pg_ts_config'::regclass then
      found_rows := found_rows || array(select row(tableoid, xmin, null, to_jsonb(r))::walback.catalog_row from pg_ts_config_map r where mapcfg = id);
    end if;
  end if;
  return (select coalesce(jsonb_agg(jsonb_build_array(r.catalog::int8, r.catalog::regclass, r.writer::text::int8, r.columns)), '[]')
          from unnest(found_rows) own, lateral (
            select own.catalog, own.writer, own.columns
            union all select tableoid, xmin, to_jsonb(r) from pg_description r where (objoid, classoid) = (own.id, own.catalog)
            union all select tableoid, xmin, to_jsonb(r) from pg_seclabel r where (objoid, classoid) = (own.id, own.catalog)
            union all select tableoid, xmin, to_jsonb(r) from pg_depend r where (classid, objid, deptype) = (own.catalog, own.id, 'x')
            offset 0) r(catalog, writer, columns));
end $$;

-- Every row about a user's object, as the object and the row's writer.
create or replace function walback.catalog_entries(out class oid, out id oid, out writer xid) returns setof record
language sql stable as $$
  select * from (
    select tableoid, oid, xmin from pg_class
    union all select 'pg_class'::regclass, attrelid, xmin from pg_attribute
    union all select 'pg_class'::regclass, indrelid, xmin from pg_index
    union all select tableoid, oid, xmin from pg_attrdef
    union all select 'pg_class'::regclass, inhrelid, xmin from pg_inherits
    union all select 'pg_class'::regclass, seqrelid, xmin from pg_sequence
    union all select 'pg_class'::regclass, ftrelid, xmin from pg_foreign_table
    union all select 'pg_enum'::regclass, oid, xmin from pg_enum
    union all select classoid, objoid, xmin from pg_description
    union all select classoid, objoid, xmin from pg_seclabel
    union all select tableoid, oid, xmin from pg_constraint
    union all select tableoid, oid, xmin from pg_trigger
    union all select tableoid, oid, xmin from pg_rewrite
    union all select tableoid, oid, xmin from pg_policy
    union all select tableoid, oid, xmin from pg_statistic_ext
    union all select tableoid, oid, xmin from pg_publication_rel
    union all select tableoid, oid, xmin from pg_type
    union all select tableoid, oid, xmin from pg_proc
    union all select tableoid, oid, xmin from pg_extension
    union all select tableoid, oid, xmin from pg_default_acl
    union all select * from walback.other_entries()
  ) own(class, id, writer) where id >= 16384
  union all select tableoid, oid, xmin from pg_namespace
  union all select d.tableoid, d.oid, writer from pg_database d, lateral (
    select d.xmin union all select xmin from pg_db_role_setting where setdatabase = d.oid
    union all select xmin from pg_shdescription where objoid = d.oid) w(writer) where datname = current_database()
$$;

-- The units in which a transaction from `since` on has written a row, each with those transactions.
create or replace function walback.units_written(since xid8, out unit jsonb, out writers xid8[]) returns setof record
language plpgsql stable set jit = off as $$
begin
  return query
  select own, array_agg(distinct (since::text::int8 + age(since::xid) - age(writer))::text)::xid8[]
  from (select distinct class, id, writer::text from walback.catalog_entries() where age(writer) <= age(since::xid)) recent(class, id, xid),
       lateral (select xid::xid, walback.unit_of(class, id) offset 0) u(writer, own)
  where own is not null group by own having walback.is_users(own);
end $$;

-- The units that this transaction has written to. It sees no other that is still in progress.
create or replace function walback.units_written_here() returns jsonb[] language sql as $$
  select array(select unit from walback.units_written(pg_current_xact_id()) where exists (
    select from unnest(writers) writer
    where case when writer >= pg_snapshot_xmax(pg_current_snapshot()) then true else pg_xact_status(writer) = 'in progress' end))
$$;
