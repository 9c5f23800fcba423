-- Definitions of schema objects, in the form of `model::Object`.
--
-- An object's id is its address in the catalog: class, OID and column number. A unit is an object with all that
-- lives and dies with it, such as a table with its columns and indexes, and is always described whole.
-- `text` is SQL, and so changes when something that it mentions is renamed. `stamp` changes only with its meaning.

create or replace function walback.address(class regclass, id oid, sub int = 0) returns jsonb language sql stable as $$
  select jsonb_build_array(class::oid::int8, id::int8, sub)
$$;

create or replace function walback.stamp(definition text) returns text language sql stable as $$
  select left(encode(sha256(convert_to(regexp_replace(
    definition, ':(\w*location|stmt_len|list_start|list_end|rexpr_list_\w+) -?\d+', '', 'g'), 'UTF8')), 'hex'), 16)
$$;

-- The object that stands for a catalog entry: an array type is its element, a key's index is its constraint.
create or replace function walback.principal(class oid, id oid, sub int) returns jsonb language plpgsql stable as $$
declare
  whole record;
begin
  select refclassid, refobjid into whole from pg_depend
  where (classid, objid, objsubid) = (class, id, 0) and deptype in ('i', 'e') and refobjsubid = 0 and refobjid <> id
  order by deptype limit 1;
  if found then
    return walback.principal(whole.refclassid, whole.refobjid, 0);
  end if;
  return walback.address(class, id, greatest(sub, 0));
end $$;

-- NULL for a kind of object that walback does not model.
create or replace function walback.unit_of(class oid, id oid) returns jsonb language plpgsql stable as $$
declare
  principal jsonb := walback.principal(class, id, 0);
  rel oid;
begin
  class := principal ->> 0;
  id := principal ->> 1;
  case class::regclass::text
    when 'pg_namespace', 'pg_extension' then return principal;
    when 'pg_proc' then return (select principal from pg_proc where oid = id and prokind <> 'a');
    when 'pg_type' then return (select principal from pg_type where oid = id and typtype in ('e', 'd', 'c', 'r'));
    when 'pg_class' then rel := coalesce((select indrelid from pg_index where indexrelid = id), id);
    when 'pg_trigger' then rel := (select tgrelid from pg_trigger where oid = id);
    when 'pg_rewrite' then rel := (select ev_class from pg_rewrite where oid = id);
    when 'pg_policy' then rel := (select polrelid from pg_policy where oid = id);
    when 'pg_statistic_ext' then rel := (select stxrelid from pg_statistic_ext where oid = id);
    when 'pg_publication_rel' then rel := (select prrelid from pg_publication_rel where oid = id);
    when 'pg_constraint' then
      return (select case when contypid <> 0 then walback.unit_of('pg_type'::regclass, contypid)
                          else walback.unit_of('pg_class'::regclass, conrelid) end from pg_constraint where oid = id);
    else return null;
  end case;
  return (select walback.principal('pg_class'::regclass, oid, 0) from pg_class where oid = rel and relkind <> 'f');
end $$;

-- One facet for each privilege. The owner is `o`, so that a change of owner changes no grant.
create or replace function walback.rights(acl aclitem[], kind "char", owner oid) returns jsonb language plpgsql stable as $$
begin
  return (select coalesce(jsonb_object_agg(
            format('grant %s %s %s', coalesce(nullif(grantee, owner)::text, 'o'), coalesce(nullif(grantor, owner)::text, 'o'),
                   privilege_type), is_grantable::text), '{}')
          from aclexplode(nullif(coalesce(acl, acldefault(kind, owner)), '{}')))
         || case when kind = 'c' then '{}' else jsonb_build_object('owner', owner::text) end;
end $$;

create or replace function walback.collation(id oid, type oid) returns text language sql stable as $$
  select ' collate ' || nullif(id, typcollation)::regcollation from pg_type where oid = type
$$;

-- NULL while it is locked. The exception gives the lock back, which a DROP would otherwise have to upgrade.
create or replace function walback.position(sequence oid) returns text language plpgsql set lock_timeout = '1ms' as $$
declare
  upcoming text;
begin
  execute format('select last_value::numeric + is_called::int * seqincrement from %s, pg_sequence where seqrelid = $1',
                 sequence::regclass) into upcoming using sequence;
  raise exception 'done';
exception when others then
  return upcoming;
end $$;

-- `also` is a second catalog entry whose dependencies are the object's.
do $once$ begin if to_regtype('walback.part') is null then
  create type walback.part as (
    kind text, id jsonb, parent jsonb, name text, facets jsonb, stamp text, text jsonb, links jsonb, also jsonb);
end if; end $once$;

create or replace function walback.index_facts(index oid, out facets jsonb, out stamp text, out probe jsonb)
language plpgsql stable as $$
begin
  select jsonb_build_object(
           'options', nullif(to_jsonb(c.reloptions)::text, '[]'), 'clustered', nullif(indisclustered, false)::text,
           'tablespace', (select spcname from pg_tablespace where oid = c.reltablespace)),
         concat(c.relam, indisunique, indkey, '/', indclass, '/', indcollation, '/', indoption, indnkeyatts, indexprs,
                indpred, to_jsonb(i) ->> 'indnullsnotdistinct'),
         case when indisunique then jsonb_build_object(
           'predicate', pg_get_expr(indpred, indrelid), 'nulls_equal', nullif(to_jsonb(i) ->> 'indnullsnotdistinct', 'false'),
           'elements', (select jsonb_agg(pg_get_indexdef(index, n, false) order by n)::text from generate_series(1, indnkeyatts) n))
         else '{}' end
  into facets, stamp, probe from pg_index i join pg_class c on c.oid = indexrelid where indexrelid = index;
end $$;

create or replace function walback.constraint_parts(rel oid, domain oid, parent jsonb) returns setof walback.part
language plpgsql stable as $$
declare
  k pg_constraint;
  i record;
  keyed bool;
begin
  for k in select * from pg_constraint where (conrelid, contypid) = (rel, domain) and contype not in ('n', 't')
           and (contype <> 'f' or conparentid = 0) loop
    keyed := k.contype in ('p', 'u', 'x');
    i := walback.index_facts(case when keyed then k.conindid end);
    return next row('constraint', walback.address('pg_constraint', k.oid), parent, k.conname,
      jsonb_build_object('unvalidated', nullif(not k.convalidated, false)::text,
                         'inherited', nullif(not k.conislocal or k.conparentid <> 0, false)::text) || coalesce(i.facets, '{}'),
      concat(k.contype, k.conkey, k.confrelid, k.confkey, k.conbin, k.condeferrable, k.condeferred, k.confupdtype,
             k.confdeltype, k.confmatchtype, k.connoinherit, to_jsonb(k) ->> 'conenforced', i.stamp),
      jsonb_build_object('type', k.contype::text, 'test', pg_get_expr(k.conbin, k.conrelid),
                         'definition', regexp_replace(pg_get_constraintdef(k.oid), ' NOT VALID$', '')) || coalesce(i.probe, '{}'),
      case when k.contype = 'f' then jsonb_build_object(
        'columns', array(select walback.address('pg_class', rel, n) from unnest(k.conkey) n),
        'references', array(select walback.address('pg_class', k.confrelid, n) from unnest(k.confkey) n)) end,
      case when keyed then walback.address('pg_class', k.conindid) end)::walback.part;
  end loop;
end $$;

create or replace function walback.sequence_part(c pg_class, parent jsonb) returns walback.part language plpgsql as $$
declare
  owner record;
begin
  select walback.address('pg_class', refobjid, refobjsubid) as id, case deptype when 'i' then attidentity end as identity
  into owner from pg_depend join pg_attribute on (attrelid, attnum) = (refobjid, refobjsubid)
  where (classid, objid, refclassid) = ('pg_class'::regclass, c.oid, 'pg_class'::regclass) and deptype in ('a', 'i');
  return (select row(
      case when owner.identity is null then 'sequence' else 'identity' end, walback.address('pg_class', c.oid),
      case when owner.identity is null then parent else owner.id end, c.relname,
      jsonb_build_object(
        'as', seqtypid::regtype::text, 'start with', seqstart::text, 'increment by', seqincrement::text,
        'minvalue', seqmin::text, 'maxvalue', seqmax::text, 'cache', seqcache::text, 'cycle', nullif(seqcycle, false)::text,
        'generated', case owner.identity when 'a' then 'always' when 'd' then 'by default' end,
        'unlogged', nullif(c.relpersistence = 'u', false)::text) || walback.rights(c.relacl, 's', c.relowner),
      '', jsonb_build_object('position', walback.position(c.oid)),
      case when owner.identity is null and owner.id is not null then jsonb_build_object('owned_by', array[owner.id]) end,
      null)::walback.part
    from pg_sequence where seqrelid = c.oid);
end $$;

create or replace function walback.relation_parts(rel oid) returns setof walback.part language plpgsql as $$
declare
  c pg_class := (select c from pg_class c where oid = rel);
  own jsonb := walback.address('pg_class', rel);
  schema jsonb := walback.address('pg_namespace', c.relnamespace);
  is_table bool := c.relkind in ('r', 'p');
  r pg_rewrite;
begin
  if c.relkind = 'S' then
    return next walback.sequence_part(c, schema);
    return;
  elsif c.relkind in ('v', 'm') then
    r := (select w from pg_rewrite w where ev_class = rel and rulename = '_RETURN');
  elsif is_table is not true then
    return;
  end if;
  return next row(
    case c.relkind when 'v' then 'view' when 'm' then 'materialized view' else 'table' end, own, schema, c.relname,
    jsonb_build_object(
      'options', nullif(to_jsonb(c.reloptions || array(
        select 'toast.' || unnest(reloptions) from pg_class where oid = c.reltoastrelid))::text, '[]'),
      'tablespace', (select spcname from pg_tablespace where oid = c.reltablespace),
      'unlogged', nullif(c.relpersistence = 'u', false)::text, 'bound', pg_get_expr(c.relpartbound, rel),
      'row_security', nullif(c.relrowsecurity, false)::text, 'forced_row_security', nullif(c.relforcerowsecurity, false)::text,
      'unmodelled', case when c.reloftype <> 0 then 'a table of a type' when c.relam not in (0, 2) then 'an access method'
                         when c.relam = 2 and c.relkind = 'p' then 'an access method' end)
      || walback.rights(c.relacl, 'r', c.relowner) || (
        -- The triggers that are no objects of their own: those of foreign keys, and a partition's inherited ones.
        select coalesce(jsonb_object_agg(case when tgparentid = 0 or tgname ~ '^RI_ConstraintTrigger' then 'key_triggers'
                                              else 'trigger ' || tgname end, tgenabled::text), '{}')
        from pg_trigger where tgrelid = rel and (tgisinternal or tgparentid <> 0) and tgenabled <> 'O'),
    case when is_table then concat((select row(partstrat, partattrs, partexprs) from pg_partitioned_table where partrelid = rel))
         else r.ev_action::text end,
    case when is_table then jsonb_build_object('key', pg_get_partkeydef(rel))
         else jsonb_build_object('query', pg_get_viewdef(rel), 'populated', nullif(c.relispopulated, false)::text) end,
    (select jsonb_build_object('parents', array_agg(walback.address('pg_class', inhparent) order by inhseqno))
     from pg_inherits where inhrelid = rel),
    case when not is_table then walback.address('pg_rewrite', r.oid) end)::walback.part;

  return query
  select p.* from pg_attribute a left join pg_attrdef d on (adrelid, adnum) = (attrelid, attnum), lateral (
    select case when is_table then 'column' else 'view column' end, walback.address('pg_class', rel, attnum), own, attname::text,
      jsonb_build_object(
        'not_null', case when attnotnull then coalesce(
          (select conname::text from pg_constraint where conrelid = rel and contype = 'n' and conkey = array[attnum]), '') end,
        'inherited', nullif(not attislocal, false)::text, 'statistics', nullif(attstattarget, -1)::text,
        'storage', nullif(attstorage, (select typstorage from pg_type where oid = atttypid))::text,
        'compression', nullif(attcompression::text, ''), 'options', to_jsonb(attoptions)::text)
        || case when attacl is null then '{}' else walback.rights(attacl, 'c', c.relowner) end,
      case when is_table then concat(atttypid, '/', atttypmod, '/', attcollation, case when attgenerated <> '' then adbin end) else '' end,
      case when is_table then jsonb_build_object(
        'type', format_type(atttypid, atttypmod), 'base', format_type(atttypid, -1),
        'storage', (select typstorage::text from pg_type where oid = atttypid),
        'collation', walback.collation(attcollation, atttypid),
        'generated', case when attgenerated <> '' then format('generated always as (%s) %s', pg_get_expr(adbin, rel),
                                                              case attgenerated when 's' then 'stored' else 'virtual' end) end) end,
      null::jsonb, case when attgenerated <> '' then walback.address('pg_attrdef', d.oid) end
    union all
    select 'default', walback.address('pg_attrdef', d.oid), walback.address('pg_class', rel, attnum), '', null, adbin::text,
           jsonb_build_object('expression', pg_get_expr(adbin, rel), 'constant', nullif(
             adbin::text !~ '\{(?!CONST|FUNCEXPR|RELABELTYPE|COERCETODOMAIN|ARRAYCOERCEEXPR|CASETESTEXPR|ARRAYEXPR)|:funcformat [03]',
             false)::text), null, null
    where d.oid is not null and attgenerated = ''
  ) p where attrelid = rel and attnum > 0 and not attisdropped;

  return query select * from walback.constraint_parts(rel, 0, own);
  if c.relhasindex then
    return query
    select 'index', walback.address('pg_class', x.oid), own, x.relname::text,
           f.facets || jsonb_build_object('inherited', nullif(x.relispartition, false)::text), f.stamp,
           f.probe || jsonb_build_object('definition', pg_get_indexdef(x.oid)), null::jsonb, null::jsonb
    from pg_index join pg_class x on x.oid = indexrelid, walback.index_facts(indexrelid) f
    where indrelid = rel and (indisvalid or x.relkind = 'I')
      and not exists (select from pg_constraint where conrelid = rel and conindid = x.oid and contype in ('p', 'u', 'x'));
  end if;
  if c.relhastriggers then
    return query
    select 'trigger', walback.address('pg_trigger', oid), own, tgname::text,
           jsonb_build_object('firing', nullif(tgenabled::text, 'O')),
           concat(tgfoid, '/', tgtype, '/', tgattr, tgargs, tgqual, tgdeferrable, tginitdeferred, tgoldtable, tgnewtable),
           jsonb_build_object('definition', pg_get_triggerdef(oid)), null::jsonb, null::jsonb
    from pg_trigger where tgrelid = rel and not tgisinternal and tgparentid = 0 and not starts_with(tgname, 'walback_attribution_');
  end if;
  if c.relhasrules then
    return query
    select 'rule', walback.address('pg_rewrite', oid), own, rulename::text,
           jsonb_build_object('firing', nullif(ev_enabled::text, 'O')), concat(ev_type, is_instead, ev_qual, ev_action),
           jsonb_build_object('definition', pg_get_ruledef(oid)), null::jsonb, null::jsonb
    from pg_rewrite where ev_class = rel and rulename <> '_RETURN';
  end if;
  return query
  select 'policy', walback.address('pg_policy', oid), own, polname::text,
         jsonb_build_object('roles', array_to_string(polroles, ' ')), concat(polcmd, polpermissive, polqual, '/', polwithcheck),
         jsonb_build_object(
           'head', format('as %s for %s', case when polpermissive then 'permissive' else 'restrictive' end, case polcmd
             when 'r' then 'select' when 'a' then 'insert' when 'w' then 'update' when 'd' then 'delete' else 'all' end),
           'definition', concat(' using (' || pg_get_expr(polqual, rel) || ')', ' with check (' || pg_get_expr(polwithcheck, rel) || ')')),
         null::jsonb, null::jsonb
  from pg_policy where polrelid = rel
  union all
  select 'statistics', walback.address('pg_statistic_ext', oid), walback.address('pg_namespace', stxnamespace), stxname::text,
         jsonb_build_object('owner', stxowner::text, 'statistics', nullif(stxstattarget, -1)::text),
         concat(stxkeys, stxkind, stxexprs), jsonb_build_object('definition', pg_get_statisticsobjdef(oid)), null, null
  from pg_statistic_ext where stxrelid = rel
  union all
  select 'publication entry', walback.address('pg_publication_rel', e.oid), own, pubname::text, null,
         concat(j ->> 'prattrs', j ->> 'prqual'),
         jsonb_build_object('definition', walback.publication_filter(e.oid)), null, null
  from pg_publication_rel e join pg_publication p on p.oid = prpubid, to_jsonb(e) j
  where prrelid = rel and pubname <> 'walback_changes';
end $$;

create or replace function walback.publication_filter(entry oid) returns text language plpgsql stable as $$
begin
  if current_setting('server_version_num')::int < 150000 then
    return '';
  end if;
  return (select concat(' (' || (select string_agg(quote_ident(attname), ', ' order by attnum) from pg_attribute
                                 where attrelid = prrelid and attnum = any(prattrs)) || ')',
                        ' where (' || pg_get_expr(prqual, prrelid) || ')')
          from pg_publication_rel where oid = entry);
end $$;

create or replace function walback.type_parts(type oid) returns setof walback.part language plpgsql stable as $$
declare
  t pg_type := (select t from pg_type t where oid = type);
  own jsonb := walback.address('pg_type', type);
  stamp text := '';
  definition text;
begin
  if t.typtype = 'e' then
    return query select 'label', walback.address('pg_enum', oid), own, enumlabel::text, null::jsonb, '',
                        jsonb_build_object('order', enumsortorder::text), null::jsonb, null::jsonb
                 from pg_enum where enumtypid = type;
  elsif t.typtype = 'd' then
    stamp := concat(t.typbasetype, '/', t.typtypmod, '/', t.typcollation);
    definition := concat(format_type(t.typbasetype, t.typtypmod), walback.collation(t.typcollation, t.typbasetype));
    return query select * from walback.constraint_parts(0, type, own)
                 union all select 'default', walback.address('pg_type', type, 1), own, '', null, t.typdefaultbin::text,
                                  jsonb_build_object('expression', pg_get_expr(t.typdefaultbin, 0)), null, own
                 where t.typdefaultbin is not null;
  elsif t.typtype = 'c' then
    select concat(array_agg(row(attnum, atttypid, atttypmod, attcollation) order by attnum)),
           concat('(', string_agg(concat(quote_ident(attname), ' ', format_type(atttypid, atttypmod),
                                         walback.collation(attcollation, atttypid)), ', ' order by attnum), ')')
    into stamp, definition from pg_attribute where attrelid = t.typrelid and attnum > 0 and not attisdropped;
    return query select 'attribute', walback.address('pg_class', attrelid, attnum), own, attname::text, null::jsonb, '',
                        null::jsonb, null::jsonb, null::jsonb
                 from pg_attribute where attrelid = t.typrelid and attnum > 0 and not attisdropped;
  elsif t.typtype = 'r' then
    select concat('range (subtype = ', rngsubtype::regtype, ', multirange_type_name = ', rngmultitypid::regtype,
                  ', collation = ' || nullif(rngcollation, 0)::regcollation, ', subtype_diff = ' || nullif(rngsubdiff::oid, 0)::regproc,
                  (select format(', subtype_opclass = %s.%I', opcnamespace::regnamespace, opcname) from pg_opclass where oid = rngsubopc), ')')
    into definition from pg_range where rngtypid = type;
  else
    return;
  end if;
  return next row(case t.typtype when 'e' then 'enum' when 'd' then 'domain' else 'type' end, own,
    walback.address('pg_namespace', t.typnamespace), t.typname,
    jsonb_build_object('not_null', case when t.typnotnull then '' end) || walback.rights(t.typacl, 'T', t.typowner),
    stamp, jsonb_build_object('definition', definition, 'members', (
      select c.oid::text from pg_cast c join pg_range on (castsource, casttarget) = (rngtypid, rngmultitypid) where rngtypid = type)), null,
    case when t.typtype = 'c' then jsonb_build_array('pg_class'::regclass::oid::int8, t.typrelid::int8, null) end)::walback.part;
end $$;

create or replace function walback.parts(class oid, id oid) returns setof walback.part language plpgsql as $$
begin
  if class <> 'pg_extension'::regclass and walback.principal(class, id, 0) <> walback.address(class, id) then
    return;
  end if;
  case class::regclass::text
    when 'pg_class' then return query select * from walback.relation_parts(id);
    when 'pg_type' then return query select * from walback.type_parts(id);
    when 'pg_namespace' then
      return query select 'schema', walback.address(class, id), null::jsonb, nspname::text,
                          walback.rights(nspacl, 'n', nspowner), '', null::jsonb, null::jsonb, null::jsonb
                   from pg_namespace where oid = id;
    when 'pg_extension' then
      return query select 'extension', walback.address(class, id), walback.address('pg_namespace', extnamespace), extname::text,
                          jsonb_build_object('version', extversion, 'unmodelled', case when extconfig is not null then 'tables of its own' end),
                          '', jsonb_build_object('members', (
                            select string_agg(objid::text, ' ' order by objid) from pg_depend
                            where (refclassid, refobjid, deptype) = (class, id, 'e'))), null::jsonb, null::jsonb
                   from pg_extension where oid = id;
    else
      return query select 'function', walback.address(class, id), walback.address('pg_namespace', pronamespace), proname::text,
          walback.rights(proacl, 'f', proowner) || jsonb_build_object(
          'unmodelled', (select 'an event trigger' from pg_event_trigger where evtfoid = id limit 1)),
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
  end case;
end $$;

-- NULL if it is locked. Printing a definition locks what it mentions, and the exception gives those locks back.
create or replace function walback.objects(unit jsonb) returns jsonb language plpgsql
set datestyle = iso set intervalstyle = postgres set extra_float_digits = 3 set timezone = 'UTC' set bytea_output = hex
set lc_monetary = 'C' set quote_all_identifiers = off set jit = off set plan_cache_mode = force_generic_plan
set lock_timeout = '20ms' as $$
declare
  found_parts jsonb;
begin
  select coalesce(jsonb_agg(jsonb_strip_nulls(jsonb_build_object(
    'kind', p.kind, 'id', p.id, 'unit', unit, 'parent', p.parent, 'name', p.name, 'stamp', walback.stamp(p.stamp),
    'text', p.text, 'links', p.links,
    'facets', coalesce(p.facets, '{}') || jsonb_build_object('comment', (
      select description from pg_description
      where (objoid, classoid, objsubid) = ((p.id ->> 1)::oid, (p.id ->> 0)::oid, (p.id ->> 2)::int))),
    'uses', array(
      select distinct walback.principal(refclassid, refobjid, refobjsubid)
      from unnest(array[p.id, p.also]) entry, lateral (
        select * from pg_depend where (classid, objid) = ((entry ->> 0)::oid, (entry ->> 1)::oid)
          and objsubid = coalesce((entry ->> 2)::int, objsubid) offset 0) d
      where deptype in ('n', 'a') and refobjid >= 16384 and p.kind not in ('sequence', 'identity', 'view column')
        and refclassid <> 'pg_namespace'::regclass and (p.kind, refclassid) <> ('table', 'pg_class'::regclass)
        and (refclassid, refobjid, refobjsubid) <> ((p.id ->> 0)::oid, (p.id ->> 1)::oid, (p.id ->> 2)::int)
      order by 1)))), '[]')
  into found_parts from walback.parts((unit ->> 0)::oid, (unit ->> 1)::oid) p;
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

-- A note's account of some units, with the snapshot that it was read under.
create or replace function walback.account(units jsonb[]) returns jsonb language plpgsql as $$
declare
  snapshot text := pg_current_snapshot();
  parts jsonb[] := array(select walback.objects(unit) from unnest(units) unit);
begin
  return jsonb_build_object(
    'units', units, 'snapshot', snapshot, 'objects', array(select jsonb_array_elements(unnest(parts))),
    'roles', (select coalesce(jsonb_object_agg(oid, rolname), '{}') from pg_roles where oid::text in (
      select regexp_split_to_table(jsonb_path_query_array(to_jsonb(parts), '$[*][*].facets')::text, '\D+'))),
    'unwatched', exists (select from pg_publication where pubname = 'walback_inserts' and not puballtables),
    'unread', array(select unit from unnest(units, parts) u(unit, part) where part is null),
    'tables', walback.describe(array(select (unit ->> 1)::oid from unnest(units) unit
                                     where (unit ->> 0)::oid = 'pg_class'::regclass)));
end $$;

create or replace function walback.account_of_everything() returns jsonb language sql as $$
  select walback.account(array(select unit from walback.units union select walback.address('pg_class', oid) from walback.user_tables))
         || '{"complete": true}'
$$;

-- Journals the definition of everything.
create or replace function walback.announce(as_before pg_lsn = null) returns void language sql as $$
  select walback.emit(jsonb_build_object('schema', walback.account_of_everything() || jsonb_build_object('as_before', as_before)))
$$;

-- The same where protection has had no break. What an open migration has locked keeps the definition that it has.
create or replace function walback.recheck() returns void language sql as $$
  select walback.emit(jsonb_build_object('schema', walback.account_of_everything() || '{"recheck": true}'))
$$;
