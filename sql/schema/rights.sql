-- What the installing role lends to the roles that `serve` uses, and who may call what.

-- It judges the table again, since that may have been dropped or published since the caller chose it.
create or replace function walback.act(action text, rel oid) returns void language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
declare
  publication name;
begin
  perform walback.silence();
  if not exists (select from walback.user_tables where oid = rel) then
    return;
  elsif action = 'readmit' then
    perform walback.amend_note(rel, '{"pattern": null}');
    perform walback.amend_note(rel, jsonb_build_object('pattern', walback.exclusion(rel)));
  end if;
  if action in ('enrol', 'readmit') and walback.membership(rel) is null and walback.obstacle(rel) is null then
    publication := walback.free_publication();
    if publication is null and not walback.writes_catalog() then
      publication := 'walback_changes';
      perform walback.reserve(oid, true) from pg_publication where pubname = publication;
    end if;
    perform walback.enrol(rel, publication);
  elsif action = 'withdraw' and walback.listing(rel) is not null then
    perform walback.withdraw(rel);
  elsif action = 'attribute' then
    perform walback.fit_attribution(rel);
  end if;
  perform walback.emit(jsonb_build_object('schema', walback.account(array[walback.address('pg_class', rel)])));
end $$;

-- PostgreSQL 14 cannot grant the right to these settings. A superuser may have taken it over, so it is never replaced.
do $once$ begin if to_regproc('walback.as_replica') is null then
create function walback.as_replica() returns void language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
begin
  set session_replication_role = replica;
  begin
    set deadlock_timeout = '1ms';
  exception when insufficient_privilege then
    null;
  end;
end $$;
end if; end $once$;

-- For the follower that writes here in two-way following. It can say nothing else in our name.
create or replace function walback.relay(notes text[]) returns void language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
begin
  if walback.is_active() then
    perform walback.emit(jsonb_build_object('peer', note::jsonb)) from unnest(notes) note;
  end if;
end $$;

-- Sends a NaN through the slot, so that capture sees whether wal2json loses it. No publication has a materialized view.
create or replace function walback.send_canary() returns void language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
begin
  create materialized view walback.canary as select 'NaN'::float8;
  drop materialized view walback.canary;
end $$;

-- What is new belongs to whoever installed the rest, as it will run with their rights. The roles that `serve` uses may
-- call it, and nobody else: default privileges may have granted it, the secret included.
do $$
declare
  earlier oid[] := current_setting('walback.earlier');
  act pg_proc := (select p from pg_proc p where oid = 'walback.act'::regproc);
  made text;
  grantee text;
begin
  for made in select 'function ' || oid::regprocedure from pg_proc where pronamespace = act.pronamespace and oid <> all(earlier)
              union all select 'table ' || oid::regclass from pg_class
                        where relnamespace = act.pronamespace and relkind in ('v', 'm') and oid <> all(earlier)
              union all select 'domain ' || oid::regtype from pg_type where typnamespace = act.pronamespace and typtype = 'd' and oid <> all(earlier)
              union all select 'schema walback' where act.oid <> all(earlier) loop
    for grantee in select 'public' union select a.grantee::regrole::text from pg_default_acl, aclexplode(defaclacl) a
                   where a.grantee not in (0, current_user::regrole) loop
      execute format('revoke all on %s from %s', made, grantee);
    end loop;
    continue when act.oid <> all(earlier);
    execute format('alter %s owner to %s', made, act.proowner::regrole);
    for grantee in select a.grantee::regrole::text from aclexplode(act.proacl) a where a.grantee <> 0 and made not like 'domain %' loop
      execute format('grant %s on %s to %s', case when made like 'table %' then 'select' else 'execute' end, made, grantee);
    end loop;
  end loop;
end $$;
grant usage on schema walback to public;
grant execute on function walback.label(text) to public;
-- These only read the catalog, with the caller's own rights. The role that runs an undo needs them.
grant select on walback.user_tables, walback.units to public;
grant execute on function walback.version, walback.settings, walback.describe, walback.lineage, walback.obstacle,
  walback.other_publications, walback.listing, walback.membership, walback.types_within, walback.type_facts,
  walback.type_form, walback.key_index, walback.exclusion, walback.table_note, walback.lists_tables, walback.translatable,
  walback.address, walback.stamp, walback.principal, walback.unit_of, walback.is_users, walback.rights, walback.collation,
  walback.position, walback.is_rebuilding, walback.is_copy_for_a_parent, walback.chosen_identity, walback.index_facts,
  walback.constraint_parts, walback.sequence_part, walback.column_parts, walback.relation_parts, walback.publication_filter, walback.type_parts,
  walback.extra_rights, walback.merged, walback.default_rights, walback.member_rights, walback.foreign_options,
  walback.database_parts, walback.clauses, walback.family_members, walback.aggregate_definition, walback.other_definition,
  walback.other_row, walback.other_parts, walback.parts, walback.objects, walback.other_entries,
  walback.account, walback.account_text,
  walback.catalog_rows, walback.catalog_entries, walback.units_written, walback.units_written_here to public;
