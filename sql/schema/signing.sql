-- The `walback` schema, and signing. It holds no table: that would be published by someone's FOR ALL TABLES
-- publication and stall its subscriber. Everything is said through signed logical messages.

-- The target of a redo has it already, for its position.
create schema if not exists walback;
comment on schema walback is 'Installed by `walback init`; remove it with `walback uninstall`';

-- For the end of the script, which gives an owner and rights to what it has made, and to nothing else.
do $$ begin
  perform set_config('walback.earlier', array(select oid from pg_proc where pronamespace = 'walback'::regnamespace
                                    union all select oid from pg_class where relnamespace = 'walback'::regnamespace
                                    union all select oid from pg_type where typnamespace = 'walback'::regnamespace)::text, true);
end $$;

-- `SCHEMA_VERSION` has the same number. Raise both with the first change to this folder after a release.
create or replace function walback.version() returns int language sql as 'select 2';

create or replace function walback.current_secret() returns bytea language plpgsql set exit_on_error = off as $$
begin
  return (select key from walback.secret);
exception when undefined_table or object_not_in_prerequisite_state then
  return null;
end $$;

-- A materialized view is private, unpublished and absent from dumps. It keeps its value when it is refreshed,
-- and filling it by a refresh keeps that from wal2json, which sends the first rows of a new view.
create materialized view if not exists walback.secret as
select coalesce(walback.current_secret(),
                (select string_agg(uuid_send(gen_random_uuid()), '') from generate_series(1, 4))) as key with no data;

-- Any role can emit a message with our prefix. The transaction id in the signature stops a replay.
-- It is in hex, because wal2json cuts a message at NUL.
create or replace function walback.sign(payload bytea) returns bytea language plpgsql as $$
begin
  return (select encode(sha256(substr(key, 1, 32) || sha256(substr(key, 33) || int8send(pg_current_xact_id()::text::int8) || payload)), 'hex')::bytea
          from walback.secret);
end $$;

create or replace function walback.signed(note text) returns bytea language plpgsql as $$
declare
  payload bytea := convert_to(walback.translatable(note), 'UTF8');
begin
  return walback.sign(payload) || payload;
end $$;

create or replace function walback.send(message bytea) returns void language plpgsql as $$
begin
  perform pg_logical_emit_message(true, 'walback', message);
  -- Decoding sorts a message by where its record ends and a row by where it starts, so the next row of another
  -- subtransaction would tie with the note, and could overtake it.
  perform pg_logical_emit_message(true, 'walback.spacer', '');
end $$;

create or replace function walback.emit(note jsonb) returns void language plpgsql as $$
begin
  perform walback.send(walback.signed(note::text));
end $$;

-- Keeps the event trigger from reporting our own statements, until the transaction or the trigger ends.
-- Only we can compute the value, so nobody else can hide a statement this way.
create or replace function walback.silence() returns void language sql as $$
  select set_config('walback.silent', walback.sign('silent')::text, true)
$$;
