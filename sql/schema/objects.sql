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
    walback.translatable(definition), ':(\w*location|stmt_len|list_start|list_end|rexpr_list_\w+) -?\d+', '', 'g'), 'UTF8')), 'hex'), 16)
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

-- NULL for a kind of object that walback does not model. An extension's tables and sequences are units of their own,
-- since they hold data. The rights on built-in objects, and the default privileges in all schemas, share one unit.
create or replace function walback.unit_of(class oid, id oid) returns jsonb language plpgsql stable as $$
declare
  principal jsonb;
  rel oid;
begin
  case class::regclass::text
    when 'pg_class' then rel := coalesce((select indrelid from pg_index where indexrelid = id), id);
    when 'pg_trigger' then rel := (select tgrelid from pg_trigger where oid = id);
    when 'pg_rewrite' then rel := (select ev_class from pg_rewrite where oid = id);
    when 'pg_attrdef' then rel := (select adrelid from pg_attrdef where oid = id);
    when 'pg_policy' then rel := (select polrelid from pg_policy where oid = id);
    when 'pg_statistic_ext' then rel := (select stxrelid from pg_statistic_ext where oid = id);
    when 'pg_publication_rel' then rel := (select prrelid from pg_publication_rel where oid = id);
    when 'pg_enum' then return walback.unit_of('pg_type'::regclass, (select enumtypid from pg_enum where oid = id));
    when 'pg_constraint' then
      return (select case when contypid <> 0 then walback.unit_of('pg_type'::regclass, contypid)
                          else walback.unit_of('pg_class'::regclass, conrelid) end from pg_constraint where oid = id);
    when 'pg_default_acl' then
      return (select walback.address(case defaclnamespace when 0 then class else 'pg_namespace'::regclass end, defaclnamespace)
              from pg_default_acl where oid = id);
    when 'pg_namespace' then return walback.address(class, id);
    when 'pg_subscription', 'pg_largeobject', 'pg_largeobject_metadata' then return null;
    else principal := walback.principal(class, id, 0);
  end case;
  if id < 16384 and class not in ('pg_namespace'::regclass, 'pg_database'::regclass) or id is null then
    return null;
  elsif principal is not null then
    return principal;
  end if;
  return (select case when relkind in ('r', 'p', 'S') then walback.address('pg_class', oid)
                      else walback.principal('pg_class'::regclass, oid, 0) end from pg_class where oid = rel);
end $$;

-- Whether a unit is neither the server's, nor ours, nor temporary.
create or replace function walback.is_users(unit jsonb) returns bool language sql stable as $$
  select case when class = 'pg_default_acl'::regclass or class = 'pg_extension'::regclass and id >= 16384 then true
              else (select coalesce(schema, case type when 'schema' then name end, '') !~ '^(walback$|information_schema$|pg_)'
                    from pg_identify_object(class, id, 0)) end
  from (select (unit ->> 0)::oid, (unit ->> 1)::oid) u(class, id)
$$;

-- One facet for each privilege. The owner is `o`, so that a change of owner changes no grant.
create or replace function walback.rights(acl aclitem[], kind "char", owner oid) returns jsonb language plpgsql stable as $$
begin
  return (select coalesce(jsonb_object_agg(
            format('grant %s %s %s', coalesce(nullif(grantee, owner)::text, 'o'), coalesce(nullif(grantor, owner)::text, 'o'),
                   privilege_type), is_grantable::text), '{}')
          from aclexplode(nullif(coalesce(acl, acldefault(kind, owner)), '{}')))
         || case when kind = 'c' then '{}' else jsonb_build_object('owner', owner::text) end;
end $$;

create or replace function walback.collation(id oid, type oid) returns text language plpgsql stable as $$
begin
  return (select ' collate ' || nullif(id, typcollation)::regcollation from pg_type where oid = type);
end $$;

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

-- `id` is the row's OID, if it has one.
do $once$ begin if to_regtype('walback.catalog_row') is null then
  create type walback.catalog_row as (catalog oid, writer xid, id oid, columns jsonb);
end if; end $once$;

-- The second index of a REINDEX CONCURRENTLY, which is under way or has failed.
create or replace function walback.is_rebuilding(index oid, is_valid bool) returns bool language sql stable as $$
  select not is_valid and index::regclass::text ~ '_cc(new|old)\d*"?$'
$$;

-- A foreign key has a copy for each partition of the table that it refers to.
create or replace function walback.is_copy_for_a_parent(rel oid, parent oid) returns bool language plpgsql stable as $$
begin
  return parent <> 0 and exists (select from pg_constraint where (oid, conrelid) = (parent, rel));
end $$;

-- The replica identity that the table's owner has chosen. While it is protected, its note has that.
create or replace function walback.chosen_identity(c pg_class) returns text language plpgsql stable as $$
declare
  chosen text[];
begin
  if c.relreplident = 'f' and walback.listing(c.oid) is not null then
    chosen := (select array[note ->> 'identity', note ->> 'index'] from walback.table_note(c.oid) note);
  elsif c.relkind in ('r', 'p') then
    chosen := array[c.relreplident::text];
  end if;
  if chosen[1] = 'i' then
    return (select format('using index %I', relname) from pg_index join pg_class on oid = indexrelid
            where indrelid = c.oid and (indisreplident or relname = chosen[2]));
  end if;
  return case chosen[1] when 'n' then 'nothing' when 'f' then 'full' end;
end $$;

create or replace function walback.index_facts(index oid, out facets jsonb, out stamp text, out probe jsonb)
language plpgsql stable as $$
begin
  select jsonb_build_object(
           'options', nullif(to_jsonb(c.reloptions)::text, '[]'), 'clustered', nullif(indisclustered, false)::text,
           'tablespace', (select spcname from pg_tablespace where oid = c.reltablespace), 'invalid', nullif(not indisvalid, false)::text)
           || case when indexprs is null then '{}' else (
             select coalesce(jsonb_object_agg('statistics ' || attnum, attstattarget::text), '{}') from pg_attribute
             where attrelid = index and attstattarget > -1) end,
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
           and not walback.is_copy_for_a_parent(rel, conparentid) loop
    keyed := k.contype in ('p', 'u', 'x');
    i := walback.index_facts(case when keyed then k.conindid end);
    return next row('constraint', walback.address('pg_constraint', k.oid), parent, k.conname,
      jsonb_build_object('unvalidated', nullif(not k.convalidated, false)::text,
                         'inherited', nullif(not k.conislocal or k.conparentid <> 0, false)::text,
                         'index_comment', (select description from pg_description where keyed
                                           and (objoid, classoid) = (k.conindid, 'pg_class'::regclass))) || coalesce(i.facets, '{}'),
      concat(k.contype, k.conkey, k.confrelid, k.confkey, k.conbin, k.condeferrable, k.condeferred, k.confupdtype,
             k.confdeltype, k.confmatchtype, k.connoinherit, to_jsonb(k) ->> 'conenforced', i.stamp),
      jsonb_build_object('type', k.contype::text, 'test', pg_get_expr(k.conbin, k.conrelid),
                         'definition', regexp_replace(pg_get_constraintdef(k.oid), ' NOT VALID$', '')) || coalesce(i.probe, '{}'),
      case when k.contype = 'f' then jsonb_build_object(
        'columns', array(select walback.address('pg_class', rel, n) from unnest(k.conkey) n),
        'references', array(select walback.address('pg_class', k.confrelid, n) from unnest(k.confkey) n)) else '{}' end
        || case when k.conparentid = 0 then '{}' else jsonb_build_object('attached', array[walback.address('pg_constraint', k.conparentid)]) end,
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

-- The columns of a relation and their defaults: all, or only those that this transaction has written.
create or replace function walback.column_parts(c pg_class, only_written bool) returns setof walback.part language plpgsql stable as $$
declare
  rel constant oid := c.oid;
  own constant jsonb := walback.address('pg_class', rel);
  is_table constant bool := c.relkind in ('r', 'p', 'f');
begin
  return query
  select p.* from pg_attribute a left join pg_attrdef d on (adrelid, adnum) = (attrelid, attnum)
  left join pg_constraint k on conrelid = rel and contype = 'n' and conkey = array[attnum], lateral (
    select case when is_table then 'column' else 'view column' end, walback.address('pg_class', rel, attnum), own, attname::text,
      jsonb_build_object(
        'not_null', case when attnotnull then coalesce(conname, '') end, 'not_null_inherited', nullif(not conislocal, false)::text,
        'not_null_limits', nullif(concat(case when connoinherit then ' no inherit' end, case when not convalidated then ' not valid' end), ''),
        'not_null_comment', case when k.oid is not null then obj_description(k.oid, 'pg_constraint') end,
        'inherited', nullif(not attislocal, false)::text, 'statistics', nullif(attstattarget, -1)::text,
        'storage', nullif(attstorage, (select typstorage from pg_type where oid = atttypid))::text,
        'compression', nullif(attcompression::text, ''), 'options', to_jsonb(attoptions)::text)
        || case when attacl is null then '{}' else walback.rights(attacl, 'c', c.relowner) end
        || case when attfdwoptions is null then '{}' else walback.foreign_options(attfdwoptions) end,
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
  ) p where attrelid = rel and attnum > 0 and not attisdropped and (not only_written or age(a.xmin) <= 0 or age(d.xmin) <= 0);
end $$;

create or replace function walback.relation_parts(rel oid) returns setof walback.part language plpgsql as $$
declare
  c pg_class := (select c from pg_class c where oid = rel);
  own jsonb := walback.address('pg_class', rel);
  schema jsonb := walback.address('pg_namespace', c.relnamespace);
  is_table bool := c.relkind in ('r', 'p', 'f');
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
      'access_method', (select amname from pg_am where oid = c.relam and (oid <> 2 or c.relkind = 'p')),
      'replica_identity', walback.chosen_identity(c), 'unpopulated', nullif(not c.relispopulated, false)::text)
      || case c.relkind when 'f' then walback.foreign_options((select ftoptions from pg_foreign_table where ftrelid = rel)) else '{}' end
      || (select coalesce(jsonb_object_agg(key, value), '{}') from (
            select attacl, null::aclitem[], 'column ' || attname from pg_attribute where attrelid = rel and attnum < 0
            union all select typacl, acldefault('T', typowner), 'type' from pg_type where oid = c.reltype
          ) a(acl, usual, target), jsonb_each(walback.extra_rights(acl, usual, target)) where acl is not null)
      || walback.rights(c.relacl, 'r', c.relowner) || (
        -- The triggers that are no objects of their own: those of foreign keys, and a partition's inherited ones.
        select coalesce(jsonb_object_agg(case when tgparentid = 0 or tgname ~ '^RI_ConstraintTrigger' then 'key_triggers'
                                              else 'trigger ' || tgname end, tgenabled::text), '{}')
        from pg_trigger where tgrelid = rel and (tgisinternal or tgparentid <> 0) and tgenabled <> 'O'),
    case when is_table then concat((select row(partstrat, partattrs, partexprs) from pg_partitioned_table where partrelid = rel))
         else r.ev_action::text end,
    case when is_table then jsonb_build_object('key', pg_get_partkeydef(rel), 'server', (
           select quote_ident(srvname) from pg_foreign_table join pg_foreign_server on oid = ftserver where ftrelid = rel and c.relkind = 'f'))
         else jsonb_build_object('query', pg_get_viewdef(rel), 'populated', nullif(c.relispopulated, false)::text) end,
    (select jsonb_build_object('parents', array_agg(walback.address('pg_class', inhparent) order by inhseqno),
                               'type', case when c.reloftype <> 0 then array[walback.principal('pg_type'::regclass, c.reloftype, 0)] end)
     from pg_inherits where inhrelid = rel),
    case when not is_table then walback.address('pg_rewrite', r.oid) end)::walback.part;

  return query select * from walback.column_parts(c, false);
  return query select * from walback.constraint_parts(rel, 0, own);
  if c.relhasindex then
    return query
    select 'index', walback.address('pg_class', x.oid), own, x.relname::text,
           f.facets || jsonb_build_object('inherited', nullif(x.relispartition, false)::text), f.stamp,
           f.probe || jsonb_build_object('definition', pg_get_indexdef(x.oid)),
           (select jsonb_build_object('attached', array[walback.principal('pg_class'::regclass, inhparent, 0)])
            from pg_inherits where inhrelid = x.oid), null::jsonb
    from pg_index join pg_class x on x.oid = indexrelid, walback.index_facts(indexrelid) f
    where indrelid = rel and not walback.is_rebuilding(indexrelid, indisvalid)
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
  where prrelid = rel and not walback.lists_tables(pubname);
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
    return query select * from walback.other_parts('pg_type', type);
    return;
  end if;
  return next row(case t.typtype when 'e' then 'enum' when 'd' then 'domain' else 'type' end, own,
    walback.address('pg_namespace', t.typnamespace), t.typname,
    jsonb_build_object('not_null', case when t.typnotnull then coalesce(
      (select conname from pg_constraint where (contypid, contype) = (type, 'n')), '') end) || walback.rights(t.typacl, 'T', t.typowner),
    stamp, jsonb_build_object('definition', definition, 'members', (
      select c.oid::text from pg_cast c join pg_range on (castsource, casttarget) = (rngtypid, rngmultitypid) where rngtypid = type)), null,
    case when t.typtype = 'c' then jsonb_build_array('pg_class'::regclass::oid::int8, t.typrelid::int8, null) end)::walback.part;
end $$;
