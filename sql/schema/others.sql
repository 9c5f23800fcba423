-- Definitions of the rarer kinds of object, and the rights that are not an object's own.
--
-- Those kinds are all `other` in the model. Each has a `noun` and `arguments`, which stand around its name in DROP and
-- ALTER. One that has no `definition` can be dropped, renamed and given away, but not made again.

-- One facet for each privilege in which `acl` differs from `usual`. `target` says what they are rights on.
create or replace function walback.extra_rights(acl aclitem[], usual aclitem[], target text) returns jsonb
language plpgsql stable as $$
begin
  return (select coalesce(jsonb_object_agg(format('right %s %s %s', grantee, privilege_type, target),
                                           coalesce(given.is_grantable::text, 'revoked')), '{}')
          from aclexplode(nullif(acl, '{}')) given full join aclexplode(nullif(usual, '{}')) plain using (grantee, privilege_type)
          where given.is_grantable is distinct from plain.is_grantable);
end $$;

create or replace function walback.merged(facets jsonb[]) returns jsonb language sql immutable as $$
  select coalesce(jsonb_object_agg(key, value), '{}') from unnest(facets) one, jsonb_each(one)
$$;

-- The default privileges in a schema, or with 0 those in all schemas.
create or replace function walback.default_rights(schema oid) returns jsonb language plpgsql stable as $$
begin
  return walback.merged(array(
    select walback.extra_rights(defaclacl,
             case when schema = 0 then acldefault(translate(defaclobjtype::text, 'S', 's')::"char", defaclrole) end,
             format('default %s %s', defaclrole, defaclobjtype))
    from pg_default_acl where defaclnamespace = schema));
end $$;

-- How the rights on an extension's members, or with 0 on the built-in objects, differ from those that they came with.
create or replace function walback.member_rights(extension oid) returns jsonb language plpgsql stable as $$
declare
  schema text := (select extnamespace::regnamespace || '.' from pg_extension where oid = extension);
  low oid := 0;
  high oid := 16383;
begin
  if extension <> 0 then
    select min(objid::int8), max(objid::int8) into low, high from pg_depend
    where (refclassid, refobjid, deptype) = ('pg_extension'::regclass, extension, 'e');
  end if;
  return walback.merged(array(
    select walback.extra_rights(acl, coalesce(initprivs, acldefault(kind, owner)), noun || ' ' || replace(
             (pg_identify_object(class, id, 0)).identity, coalesce(schema, ''), '@extschema@.'))
    from (
      select tableoid, oid, pronamespace, proacl, proowner, 'f'::"char", 'routine' from pg_proc
      union all select tableoid, oid, relnamespace, relacl, relowner, 'r', 'table' from pg_class
        where extension = 0 or relkind not in ('r', 'p', 'S')
      union all select tableoid, oid, typnamespace, typacl, typowner, 'T', 'type' from pg_type
      union all select tableoid, oid, 11, nspacl, nspowner, 'n', 'schema' from pg_namespace where extension = 0 and nspname not in ('public', 'information_schema')
      union all select tableoid, oid, 11, lanacl, lanowner, 'l', 'language' from pg_language
      union all select tableoid, oid, 11, fdwacl, fdwowner, 'F', 'foreign data wrapper' from pg_foreign_data_wrapper
    ) o(class, id, namespace, acl, owner, kind, noun)
    left join pg_init_privs on (objoid, classoid, objsubid) = (id, class, 0)
    where id between low and high and acl is not null and acl is distinct from initprivs and case
      when extension = 0 then namespace = 'pg_catalog'::regnamespace
      else exists (select from pg_depend where (classid, objid, refobjid, deptype) = (class, id, extension, 'e')) end));
end $$;

-- The options of a wrapper, a server, or a foreign table or its column. Secrets stay out of the journal.
create or replace function walback.foreign_options(options text[]) returns jsonb language plpgsql immutable as $$
begin
  return (select coalesce(jsonb_object_agg(case when is_secret then 'unmodelled' else 'option ' || option_name end,
                                           case when is_secret then 'a secret among its options' else option_value end), '{}')
          from pg_options_to_table(options), lateral (select option_name || option_value ~* 'password|secret|token|_key|://.*@') s(is_secret));
end $$;

-- No event trigger reports a change to these. The server keeps a list in one string.
create or replace function walback.database_parts() returns setof walback.part language plpgsql stable as $$
begin
  return query
  select 'database', walback.address('pg_database', d.oid), null::jsonb, '', walback.rights(datacl, 'd', datdba)
         || jsonb_build_object('comment', shobj_description(d.oid, 'pg_database'), 'connection_limit', nullif(datconnlimit, -1)::text)
         || (select coalesce(jsonb_object_agg(format('setting %s %s', setrole, name), to_jsonb(
               case when name ~ '^(search_path|temp_tablespaces|.*_preload_libraries)$' and value <> '' then array(
                 select coalesce(replace(item[1], '""', '"'), lower(item[2])) from regexp_matches(value, '"((?:[^"]|"")*)"|([^,\s]+)', 'g') item)
               else array[value] end)::text), '{}')
             from pg_db_role_setting, pg_options_to_table(setconfig) s(name, value) where setdatabase = d.oid),
         '', null::jsonb, null::jsonb, null::jsonb
  from pg_database d where datname = current_database();
end $$;

-- `name = value, ...` for the pairs that have a value. A value of `-` stands for no function.
create or replace function walback.clauses(variadic pairs text[]) returns text language sql immutable as $$
  select string_agg(pairs[n] || coalesce(' = ' || nullif(pairs[n + 1], ''), ''), ', ' order by n)
  from generate_series(1, cardinality(pairs), 2) n where pairs[n + 1] <> '-'
$$;

-- The operators and functions of an operator class, or those that belong to a family alone.
create or replace function walback.family_members(class oid, id oid, out members text, out needs jsonb)
language plpgsql stable as $$
begin
  select string_agg(member, ', ' order by member), jsonb_agg(distinct walback.principal(catalog, used, 0)) filter (where used >= 16384)
  into members, needs from pg_depend, lateral (
    select concat('operator ', amopstrategy, ' ', amopopr::regoperator, (
             select format(' for order by %s.%I', opfnamespace::regnamespace, opfname) from pg_opfamily where oid = amopsortfamily)),
           'pg_operator'::regclass, amopopr
    from pg_amop o where (o.tableoid, o.oid) = (classid, objid)
    union all
    select format('function %s (%s, %s) %s', amprocnum, amproclefttype::regtype, amprocrighttype::regtype, amproc::oid::regprocedure),
           'pg_proc'::regclass, amproc::oid
    from pg_amproc p where (p.tableoid, p.oid) = (classid, objid)
  ) m(member, catalog, used) where (refclassid, refobjid) = (class, id);
end $$;

create or replace function walback.aggregate_definition(id oid, name text) returns text language plpgsql stable as $$
declare
  modes constant jsonb := '{"r": "read_only", "s": "shareable", "w": "read_write"}';
begin
  return (select format('create aggregate %s (%s) (%s)', name, coalesce(nullif(pg_get_function_arguments(id), ''), '*'), walback.clauses(
      'sfunc', aggtransfn::text, 'stype', aggtranstype::regtype::text, 'sspace', nullif(aggtransspace, 0)::text,
      'finalfunc', aggfinalfn::text, 'finalfunc_extra', case when aggfinalextra then '' end,
      'finalfunc_modify', modes ->> aggfinalmodify::text, 'combinefunc', aggcombinefn::text, 'serialfunc', aggserialfn::text,
      'deserialfunc', aggdeserialfn::text, 'initcond', quote_literal(agginitval), 'msfunc', aggmtransfn::text,
      'minvfunc', aggminvtransfn::text, 'mstype', aggmtranstype::regtype::text, 'msspace', nullif(aggmtransspace, 0)::text,
      'mfinalfunc', aggmfinalfn::text, 'mfinalfunc_extra', case when aggmfinalextra then '' end,
      'mfinalfunc_modify', modes ->> aggmfinalmodify::text, 'minitcond', quote_literal(aggminitval),
      'sortop', 'operator(' || nullif(aggsortop, 0)::regoper || ')', 'hypothetical', case aggkind when 'h' then '' end,
      'parallel', '{"s": "safe", "r": "restricted"}'::jsonb ->> proparallel::text))
    from pg_aggregate join pg_proc p on p.oid = aggfnoid where p.oid = id);
end $$;

-- The statement that makes an object whose catalog row is `o`, and what it needs beside its own dependencies.
create or replace function walback.other_definition(class regclass, id oid, o jsonb, name text, out definition text, out needs jsonb)
language plpgsql stable as $$
declare
  identity text := (pg_identify_object(class, id, 0)).identity;
  members text;
begin
  if class::text in ('pg_opclass', 'pg_opfamily') then
    select * into members, needs from walback.family_members(class, id);
  end if;
  case class::text
    when 'pg_proc' then definition := walback.aggregate_definition(id, name);
    when 'pg_collation' then definition := format('create collation %s (%s)', name, walback.clauses(
      'provider', '{"c": "libc", "i": "icu", "b": "builtin"}'::jsonb ->> (o ->> 'collprovider'),
      'locale', quote_literal(coalesce(o ->> 'colllocale', o ->> 'colliculocale', case o ->> 'collprovider' when 'i' then o ->> 'collcollate' end)),
      'lc_collate', case o ->> 'collprovider' when 'c' then quote_literal(o ->> 'collcollate') end,
      'lc_ctype', case o ->> 'collprovider' when 'c' then quote_literal(o ->> 'collctype') end,
      'rules', quote_literal(o ->> 'collicurules'), 'deterministic', o ->> 'collisdeterministic'));
    when 'pg_cast' then definition := (
      select concat('create cast ', identity, case castmethod when 'f' then ' with function ' || castfunc::regprocedure
                      when 'i' then ' with inout' else ' without function' end,
                    case castcontext when 'a' then ' as assignment' when 'i' then ' as implicit' end) from pg_cast where oid = id);
    when 'pg_operator' then definition := (
      select format('create operator %s.%s (%s)', oprnamespace::regnamespace, oprname, walback.clauses(
        'function', oprcode::text, 'leftarg', oprleft::regtype::text, 'rightarg', oprright::regtype::text,
        'commutator', 'operator(' || nullif(oprcom, 0)::regoper || ')', 'negator', 'operator(' || nullif(oprnegate, 0)::regoper || ')',
        'restrict', oprrest::text, 'join', oprjoin::text, 'hashes', case when oprcanhash then '' end, 'merges', case when oprcanmerge then '' end))
      from pg_operator where oid = id and oprcode <> 0);
    when 'pg_opfamily' then
      definition := concat('create operator family ', identity, ';' || chr(10) || 'alter operator family ' || identity || ' add ' || members);
    when 'pg_opclass' then definition := (
      select format('create operator class %s %s for type %s using %I family %s.%I as %s', name, case when opcdefault then 'default' end,
                    opcintype::regtype, amname, opfnamespace::regnamespace, opfname,
                    concat_ws(', ', members, 'storage ' || coalesce(nullif(opckeytype, 0), case when members is null then opcintype end)::regtype))
      from pg_opclass c join pg_am a on a.oid = opcmethod join pg_opfamily f on f.oid = opcfamily where c.oid = id);
    when 'pg_conversion' then definition := (
      select format('create %s conversion %s for %L to %L from %s', case when condefault then 'default' end, name,
                    pg_encoding_to_char(conforencoding), pg_encoding_to_char(contoencoding), conproc) from pg_conversion where oid = id);
    when 'pg_ts_dict' then definition := format('create text search dictionary %s (template = %s%s)', name,
      (pg_identify_object('pg_ts_template'::regclass, (o ->> 'dicttemplate')::oid, 0)).identity, ', ' || (o ->> 'dictinitoption'));
    when 'pg_ts_config' then definition := format('create text search configuration %s (parser = %s)', name,
      (pg_identify_object('pg_ts_parser'::regclass, (o ->> 'cfgparser')::oid, 0)).identity) || coalesce((
        select string_agg(format(e';\nalter text search configuration %s add mapping for %I with %s', name, alias, dictionaries), '' order by alias)
        from ts_token_type((o ->> 'cfgparser')::oid), lateral (
          select string_agg(mapdict::regdictionary::text, ', ' order by mapseqno) from pg_ts_config_map
          where (mapcfg, maptokentype) = (id, tokid)) m(dictionaries) where dictionaries is not null), '');
    when 'pg_foreign_data_wrapper' then definition := (
      select concat('create foreign data wrapper ', name, ' handler ' || nullif(fdwhandler, 0)::regproc,
                    ' validator ' || nullif(fdwvalidator, 0)::regproc) from pg_foreign_data_wrapper where oid = id);
    when 'pg_foreign_server' then definition := (
      select concat('create server ', name, ' type ' || quote_literal(srvtype), ' version ' || quote_literal(srvversion),
                    ' foreign data wrapper ', quote_ident(fdwname))
      from pg_foreign_server s join pg_foreign_data_wrapper w on w.oid = srvfdw where s.oid = id);
    when 'pg_publication' then
      definition := concat('create publication ', name, case when o -> 'puballtables' = 'true' then ' for all tables' end);
    when 'pg_publication_namespace' then definition := (
      select format('alter publication %I add tables in schema %s', pubname, (o ->> 'pnnspid')::oid::regnamespace)
      from pg_publication where oid = (o ->> 'pnpubid')::oid);
      needs := jsonb_build_array(walback.address('pg_namespace', (o ->> 'pnnspid')::oid));
    when 'pg_event_trigger' then definition := (
      select format('create event trigger %s on %I %s execute function %s()', name, evtevent,
                    (select 'when tag in (' || string_agg(quote_literal(tag), ', ') || ')' from unnest(evttags) tag), evtfoid::regproc)
      from pg_event_trigger where oid = id);
    when 'pg_am' then definition := format('create access method %s type %s handler %s', name,
      case o ->> 'amtype' when 'i' then 'index' else 'table' end, o ->> 'amhandler');
    when 'pg_type' then definition := case when o -> 'typisdefined' = 'false' then 'create type ' || name end;
    else null;
  end case;
end $$;

-- A catalog row as JSON, with its writer. A user mapping's options are secret, and only a superuser may read its row.
create or replace function walback.other_row(class regclass, id oid, out o jsonb, out writer xid) language plpgsql stable as $$
begin
  if class = 'pg_user_mapping'::regclass then
    select jsonb_build_object('oid', objid), xmin into o, writer from pg_depend where (classid, objid) = (class, id) limit 1;
  else
    execute format('select to_jsonb(o), xmin from %s o where oid = $1', class) into o, writer using id;
  end if;
end $$;

-- The rows of a catalog in which `key` is `id`, with their functions as OIDs, which survive a rename.
create or replace function walback.rows_by_oid(class regclass, key name, id oid) returns jsonb language plpgsql stable as $$
declare
  found_rows jsonb;
begin
  execute format('select jsonb_agg(to_jsonb(o) - %L || jsonb_build_object(%s) order by o::text) from %s o where %I = $1', key,
    (select string_agg(format('%L, %I::oid', attname, attname), ', ') from pg_attribute where attrelid = class and atttypid = 'regproc'::regtype),
    class, key) into found_rows using id;
  return found_rows;
end $$;

create or replace function walback.other_parts(class regclass, id oid) returns setof walback.part language plpgsql stable as $$
declare
  o jsonb := (walback.other_row(class, id)).o;
  -- A catalog's columns all begin alike, as in `collname` and `collowner`.
  prefix text := (select left(key, -4) from jsonb_object_keys(o) key where key ~ '^[a-z]{2,4}name$');
  i record := pg_identify_object(class, id, 0);
  name text := coalesce(o ->> (prefix || 'name'), '');
  schema oid := o ->> (prefix || 'namespace');
  owner oid := o ->> (prefix || 'owner');
  qualified text := concat(schema::regnamespace || '.', quote_ident(name));
  made record;
begin
  if o is null or class::text in ('pg_publication', 'pg_event_trigger') and starts_with(name, 'walback_') then
    return;
  end if;
  made := walback.other_definition(class, id, o, qualified);
  return next row('other', walback.address(class, id), case when schema is not null then walback.address('pg_namespace', schema) end, name,
    case when o ? (prefix || 'acl') then walback.rights(
           (select array_agg(item::aclitem) from jsonb_array_elements_text(nullif(o -> (prefix || 'acl'), 'null')) item),
           (case prefix when 'pro' then 'f' when 'typ' then 'T' when 'lan' then 'l' when 'fdw' then 'F' else 'S' end)::"char", owner)
         else jsonb_build_object('owner', owner::text) end
      || walback.foreign_options(array(select jsonb_array_elements_text(nullif(o -> (prefix || 'options'), 'null'))))
      || jsonb_build_object('firing', nullif(o ->> 'evtenabled', 'O'), 'publishing', case when prefix = 'pub' then walback.clauses(
           'publish', quote_literal(array_to_string(array(
             select action from unnest(array['insert', 'update', 'delete', 'truncate']) action where o -> ('pub' || action) = 'true'), ', ')),
           'publish_via_partition_root', o ->> 'pubviaroot', 'publish_generated_columns', case o ->> 'pubgencols' when 's' then 'stored' when 'n' then 'none' end) end),
    concat(case when class = 'pg_user_mapping'::regclass then '{}' else walback.rows_by_oid(class, 'oid', id) -> 0 end
           - array[prefix || 'name', prefix || 'namespace', prefix || 'owner', prefix || 'acl', prefix || 'options', 'evtenabled', 'oprcom',
                     'oprnegate', 'pubinsert', 'pubupdate', 'pubdelete', 'pubtruncate', 'pubviaroot', 'pubgencols', 'collversion'],
           case class::text
             when 'pg_proc' then walback.rows_by_oid('pg_aggregate', 'aggfnoid', id)
             when 'pg_ts_config' then walback.rows_by_oid('pg_ts_config_map', 'mapcfg', id)
             when 'pg_opfamily' then to_jsonb(array(
               select objid from pg_depend where (refclassid, refobjid) = (class, id) and classid <> 'pg_opclass'::regclass order by objid)) end),
    jsonb_build_object('noun', replace(i.type, '-', ' '), 'definition', made.definition, 'arguments', case class::text
      when 'pg_proc' then replace('(' || oidvectortypes((select proargtypes from pg_proc where oid = id)) || ')', '()', '(*)')
      when 'pg_operator' then substring(i.identity from strpos(i.identity, name || '(') + length(name))
      when 'pg_transform' then replace(i.identity, ' on language ', ' language ')
      when 'pg_user_mapping' then 'for ' || replace(i.identity, ' on server ', ' server ')
      else substr(i.identity, case when name = '' then 1 else length(qualified) + 1 end) end),
    jsonb_build_object('needs', made.needs), null)::walback.part;
end $$;
