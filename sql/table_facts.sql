-- What a repair must know of the table $1 and its partitions: column types, and every constraint as SQL fragments.
with recursive family(rel) as (
  select $1::oid union select relid::oid from pg_partition_tree($1::oid)
),
keys as (
  select * from pg_constraint k where contype = 'f' and conparentid = 0
    and to_jsonb(k) ->> 'conenforced' is distinct from 'false'
    and (conrelid in (select rel from family) or confrelid in (select rel from family))
),
-- A constraint of one partition applies to the rows that `scope` sends there.
tables as (
  select c.oid as rel, coalesce(pg_partition_root(c.oid)::oid, c.oid)::int8 as root,
         concat(case when c.relkind = 'r' then 'only ' end, c.oid::regclass) as relation,
         case when c.relispartition then pg_get_partition_constraintdef(c.oid) end as scope
  from pg_class c
  where c.oid in (select rel from family union select conrelid from keys union select confrelid from keys)
),
domains(typ, base) as (
  select oid, typbasetype from pg_type where typtype = 'd'
  union all select d.typ, t.typbasetype from domains d join pg_type t on t.oid = d.base where t.typtype = 'd'
),
-- Values are staged as their base type: a domain may forbid the NULL that stands for "not written".
columns as (
  select a.attrelid as rel, a.attnum, a.attname, a.attnotnull, a.attidentity, a.attgenerated, a.attcollation,
         b.base, format_type(b.base, -1) as type,
         case when b.base = a.atttypid then quote_ident(a.attname)
              else format('%I::%s', a.attname, format_type(b.base, -1)) end as value
  from pg_attribute a, lateral (
    select coalesce((select d.base from domains d join pg_type t on t.oid = d.base
                     where d.typ = a.atttypid and t.typtype <> 'd'), a.atttypid)) b(base)
  where a.attrelid in (select rel from tables) and a.attnum > 0 and not a.attisdropped
),
operators as not materialized (
  select oid, format('operator(%s.%s)', oprnamespace::regnamespace, oprname) as name from pg_operator
),
constraints as (
  select json_build_object(
    'kind', 'unique', 'name', x.relname, 'deferrable', not i.indimmediate,
    'nulls_equal', coalesce((to_jsonb(i) ->> 'indnullsnotdistinct')::bool, false),
    'operators', e.operators,
    'own', json_build_object(
      'root', t.root, 'relation', t.relation, 'scope', t.scope, 'predicate', pg_get_expr(i.indpred, i.indrelid),
      'elements', e.elements,
      'columns', array(
        select attname from columns c where c.rel = i.indrelid and (attnum = any(i.indkey[0:i.indnkeyatts - 1])
          or concat(i.indexprs, i.indpred) ~ format(':varattno (%s|0) ', attnum)) order by attnum)),
    'plain', i.indexprs is null and i.indpred is null and not i.indisexclusion and i.indisvalid and t.rel = $1) as fact
  from pg_index i join pg_class x on x.oid = i.indexrelid join tables t on t.rel = i.indrelid, lateral (
    select array_agg(concat('(', coalesce(c.value, pg_get_indexdef(i.indexrelid, n, false)), ')',
                            ' collate ' || nullif(i.indcollation[n - 1], 0)::regcollation) order by n),
           array_agg((select name from operators where oid = coalesce(
             (select conexclop[n] from pg_constraint where conindid = i.indexrelid and conexclop is not null),
             (select amopopr from pg_opclass k join pg_amop on amopfamily = k.opcfamily and amopstrategy = 3
                and (amoplefttype, amoprighttype) = (k.opcintype, k.opcintype) where k.oid = i.indclass[n - 1])))
             order by n)
    from generate_series(1, i.indnkeyatts) n left join columns c on (c.rel, c.attnum) = (i.indrelid, i.indkey[n - 1])
  ) e(elements, operators)
  where i.indrelid in (select rel from family) and (i.indisunique or i.indisexclusion) and i.indisready
    and not x.relispartition

  union all
  select json_build_object('kind', 'check', 'name', k.name, 'own', json_build_object(
    'root', t.root, 'relation', t.relation, 'scope', t.scope, 'elements', array[k.test],
    'columns', array(select attname from columns c where c.rel = k.rel and attnum = any(k.attnums) order by attnum)))
  from (
    select conrelid, conname::text, pg_get_expr(conbin, conrelid), conkey from pg_constraint c
    where contype = 'c' and (conrelid = $1 or coninhcount = 0) and 0 < all(conkey)
      and conrelid in (select rel from family) and to_jsonb(c) ->> 'conenforced' is distinct from 'false'
    union all
    select rel, attname || ' NOT NULL', format('pg_catalog.num_nulls(%I) = 0', attname), array[attnum] from columns
    where attnotnull and rel = $1
  ) k(rel, name, test, attnums) join tables t using (rel)
  where k.rel in (select rel from family)

  union all
  select json_build_object(
    'kind', direction.kind, 'name', k.conname, 'match_full', k.confmatchtype = 'f',
    'temporal', coalesce((to_jsonb(k) ->> 'conperiod')::bool, false), 'operators', e.operators,
    'own', direction.own, 'other', direction.other)
  from keys k join tables c on c.rel = k.conrelid join tables p on p.rel = k.confrelid, lateral (
    select array_agg(concat('(', cc.value, ')', ' collate ' || nullif(pc.attcollation, 0)::regcollation) order by n),
           array_agg(cc.attname order by n), array_agg(pc.value order by n), array_agg(pc.attname order by n),
           array_agg((select name from operators where oid = k.conpfeqop[n]) order by n)
    from generate_subscripts(k.conkey, 1) n
    join columns cc on (cc.rel, cc.attnum) = (k.conrelid, k.conkey[n])
    join columns pc on (pc.rel, pc.attnum) = (k.confrelid, k.confkey[n])
  ) e(child_elements, child_columns, parent_elements, parent_columns, operators), lateral (
    select json_build_object('root', c.root, 'relation', c.relation, 'scope', c.scope,
                             'elements', e.child_elements, 'columns', e.child_columns),
           json_build_object('root', p.root, 'relation', p.relation, 'scope', p.scope,
                             'elements', e.parent_elements, 'columns', e.parent_columns)
  ) side(child, parent), lateral (
    select 'references', side.child, side.parent where c.root = $1::oid::int8
    union all select 'referenced', side.parent, side.child where p.root = $1::oid::int8
  ) direction(kind, own, other)
)
select json_build_object(
  'name', $1::oid::regclass::text,
  'relation', (select relation from tables where rel = $1),
  'columns', array(
    select json_build_object(
      'name', c.attname, 'type', c.type, 'base_type', c.base::int8, 'value', c.value,
      'collation', nullif(c.attcollation, 0)::regcollation::text, 'identity_always', c.attidentity = 'a',
      'expression', case when c.attgenerated <> '' then pg_get_expr(d.adbin, d.adrelid) end,
      'inputs', array(select attname from columns i where i.rel = c.rel and c.attgenerated <> ''
                      and d.adbin::text like format('%%:varattno %s %%', i.attnum)),
      'sequence', (select min(seqrelid::regclass::text) from pg_sequence where seqincrement > 0 and not seqcycle and seqrelid in (
        select refobjid from pg_depend where (classid, objid) = ('pg_attrdef'::regclass, d.oid)
          and pg_get_expr(d.adbin, d.adrelid) ~ '^nextval\(.*::regclass\)$'
        union select objid from pg_depend where (refobjid, refobjsubid, deptype) = (c.rel, c.attnum, 'i'))))
    from columns c left join pg_attrdef d on (d.adrelid, d.adnum) = (c.rel, c.attnum) where c.rel = $1 order by c.attnum),
  'constraints', array(select fact from constraints order by fact::text),
  'has_extension_trigger', coalesce((
    select bool_and(prolang = 13 and exists (
      select from pg_depend f join pg_depend t using (refclassid, refobjid, deptype)
      where (f.classid, f.objid, t.classid, t.objid, deptype) = (p.tableoid, p.oid, 'pg_class'::regclass, tgrelid, 'e')))
    from pg_trigger join pg_proc p on p.oid = tgfoid
    where tgrelid = $1 and tgtype & 9 = 8 and tgenabled = 'O' and not starts_with(tgname, 'walback_attribution_')), false)
    and current_setting('is_superuser')::bool,
  'triggers', array(
    select json_build_object('oid', oid::int8, 'name', name, 'is_rule', is_rule, 'is_always', mode = 'A', 'is_repack', is_repack) from (
      select t.oid, tgname, false, tgenabled, pronamespace::regnamespace::text = 'repack'
      from pg_trigger t join pg_proc p on p.oid = tgfoid join pg_class c on c.oid = tgrelid
      -- A partitioned table's row triggers fire as their copies.
      where tgrelid in (select rel from family) and (not tgisinternal or tgconstraint = 0) and (relkind <> 'p' or tgtype & 1 = 0)
      union all select oid, rulename, true, ev_enabled, false from pg_rewrite where ev_class in (select rel from family)
    ) t(oid, name, is_rule, mode, is_repack) where mode in ('A', 'R') order by name, oid),
  'members', array(select rel::int8 from family order by 1)
)::text
