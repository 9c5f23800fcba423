-- Every user object with its properties, read from the catalog without the journal's model, so that it also shows what
-- that model misses. Objects go by name, since what comes back has a new OID. `home` is the table that it belongs to.
with own as (
  select c.* from pg_class c join pg_namespace n on n.oid = c.relnamespace
  where c.oid >= 16384 and c.relpersistence <> 't' and c.relkind <> 't' and n.nspname not in ('walback', 'pg_toast')
), objects(class, id, part, home, owner, acl, facts) as (
  select tableoid, oid, 0, 0::oid, nspowner, coalesce(nspacl, acldefault('n', nspowner)), '{}'::jsonb
  from pg_namespace where nspname !~ '^(pg_|information_schema$|walback$)'
  union all
  select 'pg_class'::regclass, oid, 0,
    coalesce((select indrelid from pg_index where indexrelid = c.oid), owned.refobjid, oid), relowner,
    case when relkind not in ('i', 'I', 'c') then
      coalesce(relacl, acldefault((case relkind when 'S' then 's' else 'r' end)::"char", relowner)) end,
    jsonb_build_object(
      'persistence', relpersistence, 'populated', relispopulated,
      'access method', (select amname from pg_am where oid = relam),
      'tablespace', (select spcname from pg_tablespace where oid = reltablespace),
      'options', (select jsonb_agg(o order by o) from unnest(reloptions) o),
      'TOAST options', (select jsonb_agg(o order by o) from pg_class t, unnest(t.reloptions) o where t.oid = c.reltoastrelid),
      'row security', relrowsecurity, 'forced row security', relforcerowsecurity, 'type', nullif(reloftype, 0)::regtype::text,
      'partition key', pg_get_partkeydef(oid), 'bound', pg_get_expr(relpartbound, oid),
      'parents', (select jsonb_agg(inhparent::regclass::text order by inhseqno) from pg_inherits where inhrelid = c.oid),
      -- A protected table is FULL, and its own choice is in its note.
      'replica identity', '{"d": "default", "n": "nothing", "f": "full", "i": "an index"}'::jsonb ->> case
        when relkind not in ('r', 'p') then null when walback.listing(oid) is null then relreplident::text
        else coalesce(walback.table_note(oid) ->> 'identity', 'd') end,
      'definition', case when relkind in ('v', 'm') then pg_get_viewdef(oid, true)
                         when relkind in ('i', 'I') then pg_get_indexdef(oid, 0, true) end,
      'state', (select jsonb_build_object('valid', indisvalid, 'clustered', indisclustered) from pg_index where indexrelid = c.oid),
      'parameters', (select to_jsonb(s) - 'seqrelid' from pg_sequence s where seqrelid = c.oid),
      'foreign options', (select ftoptions from pg_foreign_table where ftrelid = c.oid),
      'owning column', (pg_identify_object(owned.refclassid, owned.refobjid, owned.refobjsubid)).identity)
  from own c left join lateral (
    select refclassid, refobjid, refobjsubid from pg_depend
    where (classid, objid) = ('pg_class'::regclass, c.oid) and c.relkind = 'S' and refobjsubid > 0 limit 1) owned on true
  where relkind <> 'c'
  union all
  select 'pg_class'::regclass, attrelid, attnum, coalesce((select indrelid from pg_index where indexrelid = attrelid), attrelid),
    null, attacl, jsonb_build_object('statistics target', nullif(attstattarget, -1)) ||
    case when relkind in ('i', 'I') then '{}' else jsonb_build_object(
      'type', format_type(atttypid, atttypmod), 'not null', attnotnull, 'collation', nullif(attcollation, 0)::regcollation::text,
      'default', (select pg_get_expr(adbin, adrelid, true) from pg_attrdef where (adrelid, adnum) = (attrelid, attnum)),
      'identity', nullif(attidentity, ''), 'generated', nullif(attgenerated, ''), 'storage', attstorage,
      'compression', nullif(attcompression, ''), 'options', (select jsonb_agg(o order by o) from unnest(attoptions || attfdwoptions) o
                                                             where not starts_with(o, 'pg_')),
      'local', attislocal, 'position', case when relkind in ('c', 'v', 'm') then (
        select count(*) from pg_attribute b where b.attrelid = a.attrelid and b.attnum between 1 and a.attnum and not b.attisdropped) end) end
  from own join pg_attribute a on attrelid = own.oid
  where attnum > 0 and not attisdropped and (relkind not in ('S', 'i', 'I') or attstattarget > -1)
  union all
  -- The server names the copies of a foreign key that it makes for partitions.
  select tableoid, oid, 0, conrelid, null, null, jsonb_build_object('definition', pg_get_constraintdef(oid, true))
  from pg_constraint where oid >= 16384 and contype <> 't' and not (contype = 'f' and conparentid <> 0)
  union all
  select tableoid, oid, 0, tgrelid, null, null, jsonb_build_object('definition', pg_get_triggerdef(oid), 'enabled', tgenabled)
  from pg_trigger where not tgisinternal and tgname !~ '^walback'
  union all
  select tableoid, oid, 0, ev_class, null, null, jsonb_build_object('definition', pg_get_ruledef(oid, true), 'enabled', ev_enabled)
  from pg_rewrite where oid >= 16384 and rulename <> '_RETURN'
  union all
  select tableoid, oid, 0, polrelid, null, null, jsonb_build_object(
    'command', polcmd, 'permissive', polpermissive, 'roles', (select jsonb_agg(r::regrole::text order by r) from unnest(polroles) r),
    'using', pg_get_expr(polqual, polrelid, true), 'check', pg_get_expr(polwithcheck, polrelid, true))
  from pg_policy
  union all
  select tableoid, oid, 0, stxrelid, stxowner, null,
    jsonb_build_object('definition', pg_get_statisticsobjdef(oid), 'target', nullif(stxstattarget, -1))
  from pg_statistic_ext
  union all
  select t.tableoid, t.oid, 0, 0, typowner, coalesce(typacl, acldefault('T', typowner)), jsonb_build_object(
    'kind', typtype, 'labels', (select jsonb_agg(enumlabel order by enumsortorder) from pg_enum where enumtypid = t.oid),
    'base', case when typtype = 'd' then format_type(typbasetype, typtypmod) end, 'not null', typnotnull,
    'default', pg_get_expr(typdefaultbin, 0, true), 'collation', nullif(typcollation, 0)::regcollation::text,
    'range', (select jsonb_build_array(rngsubtype::regtype, rngmultitypid::regtype, rngsubdiff) from pg_range where rngtypid = t.oid))
  from pg_type t left join pg_class c on c.oid = typrelid
  where t.oid >= 16384 and coalesce(relkind, 'c') = 'c' and typtype <> 'm' and not exists (select from pg_type where typarray = t.oid)
  union all
  select tableoid, oid, 0, 0, proowner, coalesce(proacl, acldefault('f', proowner)), case prokind
    when 'a' then (select to_jsonb(a) || jsonb_build_object('aggtranstype', aggtranstype::regtype, 'aggmtranstype', aggmtranstype::regtype)
                   from pg_aggregate a where aggfnoid = p.oid)
    else jsonb_build_object('definition', pg_get_functiondef(oid)) end
  from pg_proc p where oid >= 16384
  union all
  select tableoid, oid, 0, 0, null, null, jsonb_build_object('version', extversion, 'schema', extnamespace::regnamespace)
  from pg_extension
  union all
  select r.tableoid, r.oid, 0, prrelid, null, null, jsonb_build_object(
    'condition', pg_get_expr(qual, prrelid, true), 'columns', (
      select jsonb_agg(attname order by attname) from pg_attribute
      where attrelid = prrelid and to_jsonb(r) -> 'prattrs' @> to_jsonb(attnum)))
  from pg_publication_rel r join pg_publication p on p.oid = prpubid, lateral (select /*qual*/null::pg_node_tree) q(qual)
  where pubname !~ '^walback'
  union all
  select tableoid, oid, 0, 0, null, defaclacl, '{}' from pg_default_acl
  union all
  select 'pg_largeobject'::regclass, oid, 0, 0, lomowner, lomacl,
    jsonb_build_object('digest', (select sum(hashtextextended(encode(data, 'hex'), pageno)) from pg_largeobject where loid = m.oid))
  from pg_largeobject_metadata m
  union all
  select 'pg_database'::regclass, oid, 0, 0, datdba, coalesce(datacl, acldefault('d', datdba)), jsonb_build_object(
    'comment', shobj_description(oid, 'pg_database'), 'connection limit', datconnlimit, 'settings', (
      select jsonb_agg(said order by said) from pg_db_role_setting, unnest(setconfig) s,
        concat_ws(': ', nullif(setrole, 0)::regrole, s) said where setdatabase = d.oid))
  from pg_database d where datname = current_database()
  union all
  select 'pg_authid'::regclass, oid, 0, 0, null, null, to_jsonb(r) - 'oid' || jsonb_build_object(
    'member of', (select jsonb_agg(roleid::regrole::text order by roleid::regrole::text) from pg_auth_members where member = r.oid))
  from pg_roles r where oid >= 16384
  union all
  -- Of the rarer kinds, whatever is not a reference by OID. Options may hold passwords.
  select class, (fields ->> 'oid')::oid, 0, 0, null, null, (
    select jsonb_object_agg(key, case when key like '%options' then to_jsonb(hashtextextended(value::text, 0)) else value end)
    from jsonb_each(fields) where value #>> '{}' !~ '^\d{5,}$')
  from (
    select tableoid, to_jsonb(o) from pg_cast o union all select tableoid, to_jsonb(o) from pg_operator o where oid >= 16384
    union all select tableoid, to_jsonb(o) from pg_opclass o union all select tableoid, to_jsonb(o) from pg_opfamily o
    union all select tableoid, to_jsonb(o) from pg_collation o where oid >= 16384
    union all select tableoid, to_jsonb(o) from pg_conversion o union all select tableoid, to_jsonb(o) from pg_language o
    union all select tableoid, to_jsonb(o) from pg_am o union all select tableoid, to_jsonb(o) from pg_transform o
    union all select tableoid, to_jsonb(o) || jsonb_build_object('mapping', (
      select jsonb_agg(maptokentype || ' ' || mapdict::regdictionary order by maptokentype, mapseqno)
      from pg_ts_config_map where mapcfg = o.oid)) from pg_ts_config o where oid >= 16384
    union all select tableoid, to_jsonb(o) from pg_ts_dict o union all select tableoid, to_jsonb(o) from pg_ts_parser o
    union all select tableoid, to_jsonb(o) from pg_ts_template o union all select tableoid, to_jsonb(o) from pg_foreign_server o
    union all select tableoid, to_jsonb(o) from pg_foreign_data_wrapper o
    union all select 'pg_user_mapping'::regclass, to_jsonb(o) || jsonb_build_object('oid', umid) from pg_user_mappings o
    union all select tableoid, to_jsonb(o) from pg_publication o where pubname !~ '^walback'
    union all select tableoid, to_jsonb(o) from pg_event_trigger o where evtname !~ '^walback'
  ) rare(class, fields) where (fields ->> 'oid')::oid >= 16384
)
select i.type || ' ' || i.identity, nullif(home, 0)::regclass::text, jsonb_strip_nulls(coalesce(facts, '{}') || jsonb_strip_nulls(jsonb_build_object(
  'owner', owner::regrole::text, 'privileges', (select jsonb_agg(a::text order by a::text) from unnest(acl) a),
  'comment', (select description from pg_description where (classoid, objoid, objsubid) = (class, id, part)),
  'security labels', (select jsonb_object_agg(provider, label) from pg_seclabel where (classoid, objoid, objsubid) = (class, id, part)))))::text
from objects, pg_identify_object(class, id, part) i
where coalesce(i.schema, '') !~ '^(walback$|pg_temp)' and (home = 0 or home in (select oid from own))
  and not exists (select from pg_depend where deptype = 'e' and (classid, objid) in ((class, id), ('pg_class'::regclass, home)))
