-- What belongs to the database itself, and so is in no dump of it. The server keeps a list in one string.
select json_build_object(
  'database', datname,
  'owner', pg_get_userbyid(datdba),
  'connection_limit', datconnlimit,
  'grants', array(
    select json_build_object('role', case when grantee <> 0 then pg_get_userbyid(grantee) end, 'privilege', privilege_type,
                             'is_grantable', is_grantable)
    from aclexplode(coalesce(datacl, acldefault('d', datdba))) where grantee <> datdba),
  'settings', array(
    select json_build_object('role', case when setrole <> 0 then pg_get_userbyid(setrole) end, 'name', name, 'values',
      case when name ~ '^(search_path|temp_tablespaces|.*_preload_libraries)$' and value <> '' then array(
        select coalesce(replace(item[1], '""', '"'), lower(item[2])) from regexp_matches(value, '"((?:[^"]|"")*)"|([^,\s]+)', 'g') item)
      else array[value] end)
    from pg_db_role_setting, unnest(setconfig) setting,
         lateral (select split_part(setting, '=', 1), substr(setting, strpos(setting, '=') + 1)) s(name, value)
    where setdatabase = d.oid)
)::text from pg_database d where datname = current_database()
