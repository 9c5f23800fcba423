-- The steps that keep a restore from running an owner's code with the restoring role's rights. It needs run_as.sql.
--
-- COPY runs CHECK constraints, domains and generated columns as whoever calls it. So a table that has such code steps
-- aside for a twin without any, and its owner then inserts the rows. A schema command may evaluate an IMMUTABLE function
-- whose arguments are constants, so those run as their owners meanwhile. Only a superuser can arrange the latter.

create temp table walback_earlier as select oid as rel from pg_catalog.pg_class;
create temp table walback_twins (rel oid, role oid, schema oid, name name, twin oid);
create temp table walback_confined (function oid);

-- Whatever fails is found missing afterwards.
create function pg_temp.walback_try(sql text) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
  execute sql;
exception when others then
  null;
end $$;

create function pg_temp.walback_confine() returns event_trigger language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  made oid;
begin
  -- A temporary table with a deferred trigger would get its code run at the commit.
  -- A right that was granted onward is restored as its grantor.
  if tg_tag not in ('GRANT', 'REVOKE') and not (select rolsuper from pg_roles where rolname = current_user) then
    raise insufficient_privilege using message = format('the code of %I changes the schema during the restore', current_user);
  end if;
  for made in select p.oid from pg_event_trigger_ddl_commands() c join pg_proc p on (p.tableoid, p.oid) = (c.classid, c.objid)
              join pg_roles r on r.oid = proowner where prokind = 'f' and provolatile = 'i' and not prosecdef and not rolsuper loop
    insert into walback_confined values (made);
    execute format('alter function %s security definer', made::regprocedure);
  end loop;
end $$;
select pg_temp.walback_try('create event trigger walback_restoring on ddl_command_end execute function pg_temp.walback_confine()')
where pg_catalog.current_setting('is_superuser')::bool;

create function pg_temp.walback_release() returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  made oid;
begin
  drop event trigger if exists walback_restoring;
  for made in select function from walback_confined loop
    execute format('alter function %s security invoker', made::regprocedure);
  end loop;
end $$;

-- A column whose type may hold a domain is text in the twin.
create function pg_temp.walback_make_twins() returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  t record;
  role oid;
  place text;
begin
  for t in select oid, relnamespace, relname, relispartition from pg_class
           where relkind in ('r', 'p') and relpersistence <> 't' and oid not in (select rel from walback_earlier) loop
    role := pg_temp.walback_owner(array[t.oid], true);
    if role = 0 and t.relispartition then
      role := pg_temp.walback_owner(array[pg_partition_root(t.oid)::oid], true);
    end if;
    continue when coalesce(role, 0) = 0;
    place := t.oid::regclass;
    execute format('alter table %s rename to %I', place, 'walback_aside_' || t.oid);
    execute format('create unlogged table %s (%s)', place, (
      select string_agg(format('%I %s', attname, case when y.oid < 16384 or typtype = 'e' then format_type(atttypid, atttypmod) else 'text' end), ', ')
      from pg_attribute join pg_type y on y.oid = atttypid where attrelid = t.oid and attnum > 0 and attgenerated = ''));
    insert into walback_twins values (t.oid, role, t.relnamespace, t.relname, place::regclass);
  end loop;
end $$;

create function pg_temp.walback_empty_twins(path text) returns void language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
  t record;
  lent text[];
  privilege text;
  moving text;
begin
  for t in select * from walback_twins loop
    execute format('alter table %s rename to %I', t.twin::regclass, 'walback_twin_' || t.rel);
    execute format('alter table %s rename to %I', t.rel::regclass, t.name);
  end loop;
  for t in select * from walback_twins loop
    lent := array_remove(array[
      case when not has_table_privilege(t.role, t.rel, 'insert') then 'insert on table ' || t.rel::regclass end,
      case when not has_schema_privilege(t.role, t.schema, 'usage') then 'usage on schema ' || t.schema::regnamespace end], null);
    foreach privilege in array lent loop
      execute format('grant %s to %s', privilege, t.role::regrole);
    end loop;
    select format('insert into %s %s select %s from %s', t.rel::regclass,
                  '(' || string_agg(quote_ident(attname), ', ') || ') overriding system value',
                  string_agg(format('%I::%s', attname, format_type(atttypid, atttypmod)), ', '), t.twin::regclass)
    into moving from pg_attribute where attrelid = t.rel and attnum > 0 and not attisdropped and attgenerated = '';
    perform from pg_temp.walback_as(t.role, array[t.twin::regclass::text], concat_ws(', ', nullif(nullif(path, ''), '""'), 'pg_temp'), false, moving, '{}');
    foreach privilege in array lent loop
      execute format('revoke %s from %s', privilege, t.role::regrole);
    end loop;
    execute format('drop table %s', t.twin::regclass);
  end loop;
end $$;
