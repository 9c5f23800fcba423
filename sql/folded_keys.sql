-- Of the tables $1, their partition trees and those that a foreign key ties to them, one whose partition key would run a
-- plain role's code in this superuser's session. Whoever opens a table evaluates what is constant in its key, which
-- includes the default arguments and the inlined bodies of functions.
with recursive family(rel) as (
  select coalesce(pg_partition_root(rel)::oid, rel) from (
    select unnest($1::oid[])
    union select unnest(array[conrelid, confrelid]) from pg_constraint where contype = 'f' and array[conrelid, confrelid] && $1) tied(rel)
  union select inhrelid from pg_inherits join family on inhparent = rel
)
select rel::regclass::text, pg_get_userbyid(relowner)::text
from family join pg_partitioned_table on partrelid = rel join pg_class c on c.oid = rel
where current_setting('is_superuser')::bool and not (select rolsuper from pg_roles where oid = relowner) and exists (
  select from regexp_matches(partexprs::text, ':(?:op)?funcid (\d+)', 'g') id, pg_proc p join pg_language l on l.oid = prolang
  where p.oid = id[1]::oid and p.oid >= 16384 and lanname not in ('internal', 'c')
    and (partexprs::text ~ '\{CONST' or lanname = 'sql' or pronargs = 0 or pronargdefaults > 0))
limit 1
