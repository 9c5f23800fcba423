-- The objects of a redo's target that a search asks for, with the sequences and the children of its tables.
with recursive search as (select $1::text::jsonb as s),
named as (
  select u.class, u.id from search, pg_temp.units u, lateral (
    select nspname, nspname from pg_namespace where u.class = 'pg_namespace'::regclass and oid = u.id
    union all select nspname, relname from pg_class c join pg_namespace n on n.oid = relnamespace
      where u.class = 'pg_class'::regclass and c.oid = u.id
    union all select nspname, typname from pg_type t join pg_namespace n on n.oid = typnamespace
      where u.class = 'pg_type'::regclass and t.oid = u.id
    union all select nspname, proname from pg_proc p join pg_namespace n on n.oid = pronamespace
      where u.class = 'pg_proc'::regclass and p.oid = u.id
    union all select null, extname from pg_extension where u.class = 'pg_extension'::regclass and oid = u.id
  ) place(schema, name)
  where s -> 'everything' = 'true' or u.class = 'pg_namespace'::regclass and s -> 'schemas' ? name
     or s -> 'names' ? name and coalesce(s -> 'schemas' ? schema, true)
),
family(id) as (
  select id from named where class = 'pg_class'::regclass
  union select inhrelid from pg_inherits join family on inhparent = id
),
wanted(class, id) as (
  select class::oid, id from named
  union select class, id from search, pg_temp.all_units() where s -> 'others' = 'true' and class <> 'pg_database'::regclass
    and (unit not in (select unit from pg_temp.units) or (class, id) in (select tableoid, oid from pg_proc where prokind = 'a'))
  union select 'pg_class'::regclass, id from family
  union select 'pg_namespace'::regclass, relnamespace from pg_class where oid in (select id from family)
  union select 'pg_class'::regclass, objid from pg_depend join pg_sequence on seqrelid = objid
    where (classid, refclassid) = ('pg_class'::regclass, 'pg_class'::regclass) and refobjid in (select id from family)
)
select pg_temp.account(array(select pg_temp.address(class, id) from wanted))::text
