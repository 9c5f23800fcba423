-- The owners whose code runs when the table `walback_table` is written, and whether it runs when it is only read.
-- The planner evaluates what it can of the expressions of indexes, statistics and partition keys.
with recursive family(rel) as (
  select walback_table union select inhrelid from pg_inherits join family on inhparent = rel
),
-- A column's own domain is checked when it is written, and one inside an array or a composite when its text is read.
types(typ, is_nested) as (
  select atttypid, false from pg_attribute where attrelid = walback_table and attnum > 0 and atttypid >= 16384
  union
  select part.typ, is_nested or t.typtype <> 'd' from types join pg_type t on t.oid = types.typ, lateral (
    select t.typbasetype union all select t.typelem
    union all select rngsubtype from pg_range where t.oid in (rngtypid, rngmultitypid)
    union all select atttypid from pg_attribute where attrelid = t.typrelid and attnum > 0
  ) part(typ) where part.typ >= 16384
),
expressions(rel, is_read, tree) as (
  select rel, true, concat(indexprs, indpred) from family join pg_index on indrelid = rel
  where rel = walback_table or not exists (select from pg_inherits where inhrelid = indexrelid)
  union all select rel, true, stxexprs::text from family join pg_statistic_ext on stxrelid = rel
  union all select rel, true, partexprs::text from family join pg_partitioned_table on partrelid = rel
  union all select rel, false, conbin::text from family join pg_constraint on conrelid = rel
            where rel = walback_table or coninhcount = 0
  union all select adrelid, attgenerated <> '', adbin::text from pg_attrdef join pg_attribute on (attrelid, attnum) = (adrelid, adnum)
            where adrelid = walback_table
  union all select walback_table, is_nested, conbin::text from types join pg_constraint on contypid = typ
  union all select walback_table, false, typdefaultbin::text from types join pg_type on oid = typ
),
code(rel, is_read) as (
  -- Only a superuser can make a function in C, and these read no file, run no query and change no setting.
  select rel, is_read from expressions, regexp_matches(tree, ':(?:op)?funcid (\d+)', 'g') id, lateral (
    select from pg_proc p join pg_language l on l.oid = prolang where p.oid = id[1]::oid
      and not (lanname in ('internal', 'c') and (provolatile = 'i' or proname ~ '^(nextval|now|random|.*uuid.*|.*timestamptz.*|timezone)$'))
    offset 0) called
  union all
  select rel, is_read from expressions, regexp_matches(tree, ':(?:const|result)type (\d{5,})', 'g') id, pg_type t
  where t.oid = id[1]::oid and exists (select from pg_type where oid in (t.oid, t.typelem) and typtype in ('c', 'd', 'm', 'r'))
  union all
  select walback_table, true from pg_cast c join pg_proc p on p.oid = castfunc join pg_language l on l.oid = prolang
  where c.oid >= 16384 and lanname not in ('internal', 'c') and exists (select from types where typ in (castsource, casttarget))
  union all
  select rel, false from family join pg_trigger on tgrelid = rel
  where tgenabled in ('A', 'R') and not tgisinternal and (rel = walback_table or tgparentid = 0)
  union all
  select rel, false from family join pg_rewrite on ev_class = rel where ev_enabled in ('A', 'R')
)
select relowner as owner, is_read from code join pg_class on oid = rel
