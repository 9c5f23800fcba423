-- Lets a session run SQL with only the rights of another role. TABLE_CODE stands for the query in table_code.sql.
--
-- SET ROLE can be reset. A SECURITY DEFINER function cannot, but its code can leave traps for the statements after it:
-- a search path, a deferred trigger, a held cursor, a temporary table. PostgreSQL forbids or takes back all of those
-- where it runs an owner's code for maintenance, and ANALYZE evaluates an index's predicate in that way. So the role
-- gets a temporary table of one row, and the predicate of its index runs the SQL.

-- Row 0 has the count of the others, or of the rows that were written.
create temp table walback_results (n int8, line json);
grant insert on pg_temp.walback_results to public;

-- `walback.call` has the SQL, its search path, whether it gives rows, and its parameters.
create function pg_temp.walback_perform() returns bool language plpgsql
set search_path = pg_catalog, pg_temp set cursor_tuple_fraction = 1 as $$
declare
  call text[] := nullif(current_setting('walback.call', true), '');
  found record;
  n int8 := 0;
begin
  if call is null then
    return false;
  end if;
  perform set_config('walback.call', '', true), set_config('search_path', call[2], true);
  if call[3]::bool then
    for found in execute call[1] using call[4], call[5], call[6] loop
      n := n + 1;
      insert into pg_temp.walback_results values (n, pg_catalog.row_to_json(found));
    end loop;
  else
    execute call[1] using call[4], call[5], call[6];
    get diagnostics n = row_count;
  end if;
  insert into pg_temp.walback_results values (0, pg_catalog.to_json(n));
  return false;
end $$;

create function pg_temp.walback_predicate(int) returns bool immutable language plpgsql as $$
begin
  return pg_temp.walback_perform();
end $$;
grant execute on function pg_temp.walback_perform, pg_temp.walback_predicate to public;

create function pg_temp.walback_remedy(owner oid) returns text language sql set search_path = pg_catalog, pg_temp as $$
  select format('use a role that has only the owner''s rights, as --apply-url or in the target''s URL: '
                'create role %1$I login bypassrls in role %2$s; grant set on parameter session_replication_role to %1$I;',
                left(rolname, 50) || '_repair', owner::regrole) from pg_roles where oid = owner
$$;

-- The role to run as for an owner's code, or null if the session's has no more rights than that owner.
create function pg_temp.walback_role(owner oid) returns oid language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  own pg_roles := (select r from pg_roles r where rolname = current_user);
begin
  if pg_has_role(owner, own.oid, 'usage') then
    return null;
  elsif not pg_has_role(owner, 'usage') then
    raise insufficient_privilege using message = format('%I is not a member of %s', current_user, owner::regrole),
      hint = pg_temp.walback_remedy(owner);
  -- The owner could not get past forced row security. This role can, and has nothing else of its own.
  elsif own.rolbypassrls and not (own.rolsuper or own.rolcreaterole or own.rolcreatedb or own.rolreplication)
    and not exists (select from pg_roles r where r.oid <> own.oid and pg_has_role(r.oid, 'member') and not pg_has_role(owner, r.oid, 'member'))
    and not exists (select from pg_shdepend join pg_class c on (c.tableoid, c.oid) = (classid, objid)
                    where refobjid = own.oid and relpersistence <> 't' and relnamespace::regnamespace::text <> 'walback') then
    return null;
  end if;
  return owner;
end $$;

-- The same for the code of some tables. It is 0 if they have none.
create function pg_temp.walback_owner(tables oid[], is_written bool) returns oid language plpgsql
set search_path = pg_catalog, pg_temp as $$
declare
  owners oid[] := array(select distinct owner from unnest(tables) walback_table, lateral (TABLE_CODE) code where is_read or is_written);
  roles oid[] := array_remove(array(select pg_temp.walback_role(owner) from unnest(owners) owner), null);
begin
  if cardinality(roles) > 1 then
    raise insufficient_privilege using message = format('one statement on %s would run the code of each of %s', tables::regclass[], roles::regrole[]);
  end if;
  if roles <> '{}' and exists (select from pg_class where oid = any(tables) and relrowsecurity and relforcerowsecurity)
     and not (select rolbypassrls from pg_roles where oid = roles[1]) then
    raise insufficient_privilege using hint = pg_temp.walback_remedy(roles[1]),
      message = format('forced row security would hide rows of %s from %s', tables::regclass[], roles[1]::regrole);
  end if;
  return case when owners = '{}' then 0 else roles[1] end;
end $$;

-- Gives the rows as objects with the keys c1, c2 and so on, or else their count. The role may use the temporary tables `lent`.
create function pg_temp.walback_as(role oid, lent text[], path text, gives_rows bool, sql text, parameters text[])
returns setof json language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  own text := 'walback_role_' || role;
  relation regclass;
begin
  if role = 0 then
    path := 'pg_catalog, pg_temp';
  elsif path = 'pg_catalog, pg_temp' then
    path := (select concat_ws(', ', 'pg_catalog', nullif(reset_val, ''), 'pg_temp') from pg_settings where name = 'search_path');
  end if;
  if role <> 0 and to_regclass('pg_temp.' || own) is null then
    execute format('create temp table %1$I as select 1 as n; alter table pg_temp.%1$I alter n set statistics 0;
      create index on pg_temp.%1$I (n) where pg_temp.walback_predicate(n); alter table pg_temp.%1$I owner to %2$s', own, role::regrole);
  end if;
  for relation in select to_regclass(name) from unnest(lent) name where role <> 0 loop
    if not has_table_privilege(role, relation, 'update') then
      execute format('grant select, insert, update, delete on table %s to %s', relation, role::regrole);
    end if;
  end loop;

  perform set_config('walback.call', (array[sql, path, gives_rows::text] || parameters)::text, true);
  if role <> 0 then
    -- A deferred trigger would fire with the session's rights, so the server allows none.
    set constraints all immediate;
    execute (select format('analyze pg_temp.%I', own) from pg_class where oid = to_regclass('pg_temp.' || own) and relowner = role);
  else
    perform pg_temp.walback_perform();
  end if;
  perform set_config('walback.call', '', true);
  -- A temporary function of the role's would be taken for one of ours if it fitted the arguments better.
  if not exists (select from pg_temp.walback_results where n = 0) or exists (
      select from pg_depend join pg_proc p on (p.tableoid, p.oid) = (classid, objid)
      where (refclassid, refobjid) = ('pg_namespace'::regclass, pg_my_temp_schema()) and proowner = role) then
    raise insufficient_privilege using message = format('the code of %s has tampered with the session', role::regrole);
  end if;
  return query
  with taken as (delete from pg_temp.walback_results returning *)
  select case when n = 0 then line else (select json_object_agg('c' || ordinality, value) from json_each(line) with ordinality) end
  from taken where (n > 0) = gives_rows order by n;
end $$;
