-- Attribution: a statement trigger on each protected table names the author, once for each role in a transaction.

-- A restored dump has the trigger and perhaps no secret. An exception block here would cost every transaction a
-- second transaction id.
-- Replacing it would lock it against CREATE TRIGGER, and a new table would go unprotected. A change needs a new name.
do $once$ begin if to_regproc('walback.attribute') is null then
create function walback.attribute() returns trigger language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
declare
  said text := set_config('walback.attributed', current_setting('role'), true);
  payload bytea := convert_to(json_build_array(session_user, array_remove(array[said], 'none'),
                                               current_setting('application_name'), host(inet_client_addr()))::text,
                              case getdatabaseencoding() when 'SQL_ASCII' then 'SQL_ASCII' else 'UTF8' end);
  key bytea := walback.current_secret();
begin
  if key is not null then
    -- As `walback.sign` does, without a second read of the secret.
    said := pg_logical_emit_message(true, 'walback.author', encode(sha256(substr(key, 1, 32) ||
      sha256(substr(key, 33) || int8send(pg_current_xact_id()::text::int8) || payload)), 'hex')::bytea || payload);
  end if;
  return null;
end $$;
end if; end $once$;

-- A statement trigger fires only on the table that the statement names, so a partitioned table needs one too.
create or replace function walback.wants_attribution(rel oid) returns bool language sql stable as $$
  select coalesce((walback.settings() ->> 'attribution')::bool, false)
         and (walback.listing(rel) is not null or relkind = 'p' and walback.obstacle(rel) is null)
  from pg_class where oid = rel
$$;

create or replace function walback.attribution_triggers(rel oid) returns setof pg_trigger language sql stable as $$
  select * from pg_trigger where tgrelid = rel and starts_with(tgname, 'walback_attribution_')
$$;

-- Whether the table has the trigger, in force, exactly if it should.
create or replace function walback.fits_attribution(rel oid) returns bool language sql stable as $$
  select case when walback.wants_attribution(rel) then count(*) filter (where tgenabled <> 'D') > 0 else count(*) = 0 end
  from walback.attribution_triggers(rel)
$$;

create or replace function walback.drop_attribution(rel oid, spared oid) returns void language plpgsql as $$
declare
  own name;
begin
  for own in select tgname from walback.attribution_triggers(rel) where oid <> spared loop
    execute format('drop trigger %I on %s', own, rel::regclass);
  end loop;
end $$;

-- The name is random, because restoring a table's dump makes the trigger again after the table has got one from us.
create or replace function walback.fit_attribution(rel oid) returns void language plpgsql as $$
begin
  if not walback.fits_attribution(rel) then
    perform walback.drop_attribution(rel, 0);
    if walback.wants_attribution(rel) then
      execute format('create trigger %I before insert or update or delete or truncate on %s for each statement '
        'when (current_setting(''walback.attributed'', true) is distinct from current_setting(''role'')) '
        'execute function walback.attribute()', 'walback_attribution_' || left(gen_random_uuid()::text, 8), rel::regclass);
    end if;
  end if;
end $$;
