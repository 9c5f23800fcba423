-- Attribution: a statement trigger on each protected table names the author once in each transaction.

-- A restored dump has the trigger and perhaps no secret. An exception block here would cost every transaction a
-- second transaction id.
create function walback.attribute() returns trigger language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
declare
  payload bytea := convert_to(json_build_array(session_user, nullif(current_setting('role'), 'none'),
                                               current_setting('application_name'), host(inet_client_addr()))::text, 'UTF8');
  said text := set_config('walback.attributed', 'on', true);
  key bytea := walback.current_secret();
begin
  if key is not null then
    -- As `walback.sign` does, without a second read of the secret.
    said := pg_logical_emit_message(true, 'walback.author', sha256(substr(key, 1, 32) ||
      sha256(substr(key, 33) || int8send(pg_current_xact_id()::text::int8) || payload)) || payload);
  end if;
  return null;
end $$;

-- A statement trigger fires only on the table that the statement names, so a partitioned table needs one too.
create function walback.wants_attribution(rel oid) returns bool language sql stable as $$
  select coalesce((walback.settings() ->> 'attribution')::bool, false)
         and (walback.listing(rel) is not null or relkind = 'p' and walback.obstacle(rel) is null)
  from pg_class where oid = rel
$$;

create function walback.has_attribution(rel oid) returns bool language sql stable as $$
  select exists (select from pg_trigger where tgrelid = rel and tgname = 'walback_attribution' and tgenabled <> 'D')
$$;

create function walback.fit_attribution(rel oid) returns void language plpgsql as $$
begin
  if not walback.wants_attribution(rel) then
    if exists (select from pg_trigger where tgrelid = rel and tgname = 'walback_attribution') then
      execute format('drop trigger walback_attribution on %s', rel::regclass);
    end if;
  elsif not walback.has_attribution(rel) then
    execute format('create or replace trigger walback_attribution before insert or update or delete or truncate on %s '
      'for each statement when (current_setting(''walback.attributed'', true) is distinct from ''on'') '
      'execute function walback.attribute()', rel::regclass);
  end if;
end $$;
