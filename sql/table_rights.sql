with protected as (
  select c.*, c.oid::regclass::text as name from pg_publication p, pg_publication_rel r, pg_class c
  where starts_with(pubname, 'walback_changes') and (prpubid, prrelid) = (p.oid, c.oid))
select json_build_object(
  'unreadable', array(select name from protected where row_security_active(oid)
                      or not (has_table_privilege(oid, 'select') and has_schema_privilege(relnamespace, 'usage')) order by 1 limit 20),
  'unwritable', array(select name from protected where row_security_active(oid) or not has_schema_privilege(relnamespace, 'usage')
                      or not (select bool_and(has_table_privilege(oid, p)) from unnest('{select,insert,update,delete}'::text[]) p)
                      order by 1 limit 20)
)::text
