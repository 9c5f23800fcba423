-- Gives a table protection, and takes it away.

-- Each note is the comment on a constraint of this domain. Unlike a view, that can be added without waiting for anyone, and does
-- not stand in the way when `pg_restore --clean` drops the schema. A note has the domain's OID, which differs in a restored dump.
do $once$ begin if to_regtype('walback.table_notes') is null then
  create domain walback.table_notes as int;
end if; end $once$;

create or replace function walback.forget_table(rel oid) returns void language plpgsql as $$
begin
  execute format('alter domain walback.table_notes drop constraint if exists table_%s', rel);
  -- That leaves an invalidation pending, with which no subtransaction can begin. The next write to a catalog delivers it.
  execute format('create domain walback.forgotten_%1$s as int; drop domain walback.forgotten_%1$s', rel);
end $$;

-- A null takes an entry away.
create or replace function walback.amend_note(rel oid, entries jsonb) returns void language plpgsql as $$
declare
  known constant jsonb := walback.table_note(rel);
  domain constant oid := 'walback.table_notes'::regtype;
  note jsonb := jsonb_strip_nulls(coalesce(known, '{}') || entries) - 'relation' - 'domain';
begin
  if note = '{}' then
    perform walback.forget_table(rel) where known is not null;
    return;
  elsif walback.has_old_snapshot() then
    execute format('alter domain walback.table_notes drop constraint if exists table_%1$s;
                    alter domain walback.table_notes add constraint table_%1$s check (true)', rel);
  elsif not exists (select from pg_constraint where (conrelid, contypid, conname) = (0, domain, ('table_' || rel)::name)) then
    execute format('alter domain walback.table_notes add constraint table_%s check (true)', rel);
  end if;
  note := note || jsonb_build_object('relation', rel::regclass::text, 'domain', domain::text);
  if note is distinct from known or walback.has_old_snapshot() then
    execute format('comment on constraint table_%s on domain walback.table_notes is %L', rel, note);
  end if;
end $$;

-- Takes over the notes of a restored dump, which has them under other OIDs, and the views in which version 1 kept identities.
create or replace function walback.adopt_identities() returns void language plpgsql security definer
set search_path = pg_catalog, pg_temp as $$
declare
  stale record;
  note jsonb;
  adopted jsonb := '{}';
begin
  perform walback.silence();
  for stale in select oid::regclass as view, substr(relname, 10)::oid as rel from pg_class
               where relnamespace = 'walback'::regnamespace and relname ~ '^identity_\d+$' loop
    execute format('select to_jsonb(v) from %s v', stale.view) into note;
    execute format('drop view %s', stale.view);
    adopted := adopted || jsonb_build_object(
      coalesce((select oid from walback.user_tables where oid = stale.rel), to_regclass(note ->> 'relation'), 0)::oid, note);
  end loop;
  for stale in select substr(conname, 7)::oid as rel, obj_description(oid, 'pg_constraint')::jsonb as note, contypid
               from pg_constraint where contypid = 'walback.table_notes'::regtype loop
    if stale.note ->> 'domain' is distinct from stale.contypid::text then
      adopted := adopted || jsonb_build_object(coalesce(to_regclass(stale.note ->> 'relation')::oid, 0), stale.note);
      perform walback.forget_table(stale.rel);
    end if;
  end loop;
  perform walback.amend_note(t.oid, value) from jsonb_each(adopted), walback.user_tables t where t.oid = key::oid;
end $$;

-- Brings the note of every exclusion up to date. `given` has a pattern, or null, for the tables of which `init` knows better.
create or replace function walback.follow_exclusions(given jsonb) returns void language plpgsql as $$
begin
  perform walback.amend_note(t.oid, jsonb_build_object('pattern', value)) from jsonb_each(given), walback.user_tables t where t.oid = key::oid;
  perform walback.amend_note(oid, jsonb_build_object('pattern', walback.exclusion(oid))) from walback.user_tables;
end $$;

create or replace function walback.remember_identity(rel oid, identity "char") returns void language plpgsql as $$
begin
  perform walback.amend_note(rel, jsonb_build_object('identity', nullif(identity, 'd')::text, 'index', (
    select relname from pg_index join pg_class on oid = indexrelid where indrelid = rel and indisreplident and identity = 'i')));
end $$;

-- A command has chosen a replica identity for a protected table. That is the one it gets when protection ends.
create or replace function walback.keep_full(rel oid, chosen "char") returns void language plpgsql as $$
begin
  perform walback.remember_identity(rel, chosen);
  if chosen <> 'f' then
    execute format('alter table only %s replica identity full', rel::regclass);
  end if;
end $$;

-- Altering a publication locks it until the commit, and there is no way to try that lock. So whoever is about to takes this one
-- first. The bytes of the first number spell "wbpb".
create or replace function walback.reserve(publication oid, waits bool) returns bool language plpgsql as $$
begin
  if current_setting('server_version_num')::int < 150000 then
    return true;
  elsif not waits then
    return pg_try_advisory_xact_lock(2002940002, publication::int4);
  end if;
  perform pg_advisory_xact_lock(2002940002, publication::int4);
  return true;
end $$;

-- One in which this transaction can list tables without waiting, if there is one. Waiting would make one CREATE TABLE
-- queue behind another, or deadlock with it.
create or replace function walback.free_publication() returns name language plpgsql as $$
declare
  publication record;
  busy oid[];
begin
  select pubname into publication from pg_publication
  where pubname = current_setting('walback.publication', true)::name and walback.lists_tables(pubname) and not puballtables;
  if found then
    return publication.pubname;
  end if;
  busy := array(select objid from pg_locks where locktype = 'object' and classid = 'pg_publication'::regclass
                and pid is distinct from pg_backend_pid());
  for publication in select oid, pubname from pg_publication
                     where walback.lists_tables(pubname) and not puballtables and pg_has_role(pubowner, 'usage') and oid <> all(busy)
                     order by length(pubname), pubname loop
    if walback.reserve(publication.oid, false) then
      return set_config('walback.publication', publication.pubname, true);
    end if;
  end loop;
  return null;
end $$;

-- From 18 on, a listed table with a generated column rejects UPDATE and DELETE without this, and decoding stops if two
-- publications disagree on it. Those that come from an older server lack it.
create or replace function walback.publish_generated_columns() returns void language plpgsql as $$
declare
  publication name;
begin
  for publication in select pubname from pg_publication p
                     where (walback.lists_tables(pubname) or pubname = 'walback_inserts') and to_jsonb(p) ->> 'pubgencols' = 'n' loop
    execute format('alter publication %I set (publish_generated_columns = stored)', publication);
  end loop;
end $$;

-- ALTER PUBLICATION waits for every transaction that has altered the same one, and may deadlock with it. A superuser can write
-- the two rows of a listing by hand, for which nobody else waits who does not use the table.
create or replace function walback.writes_catalog() returns bool language sql stable as $$
  select current_setting('server_version_num')::int >= 150000 and (select rolsuper from pg_roles where rolname = current_user)
$$;

create or replace function walback.delist(rel oid) returns void language plpgsql as $$
declare
  publication record;
begin
  for publication in select oid, pubname from walback.listed_in(rel) loop
    if walback.writes_catalog() and not walback.has_old_snapshot() then
      execute format('lock table only %s in %s exclusive mode', rel::regclass, (
        select case when pg_has_role(session_user, relowner, 'member') then 'access' else 'share update' end from pg_class where oid = rel));
      with gone as (delete from pg_publication_rel where (prrelid, prpubid) = (rel, publication.oid) returning tableoid, oid)
      delete from pg_depend using gone where (classid, objid) = (gone.tableoid, gone.oid);
      -- This tells every session to look at the table's publications again.
      update pg_class set relname = relname where oid = rel;
    else
      perform walback.reserve(publication.oid, true);
      execute format('alter publication %I drop table only %s', publication.pubname, rel::regclass);
    end if;
  end loop;
end $$;

-- Without a `publication`, none is free.
create or replace function walback.list(rel oid, publication name) returns void language plpgsql as $$
begin
  if publication is not null then
    execute format('alter publication %I add table only %s', publication, rel::regclass);
    return;
  end if;
  with made as (insert into pg_publication_rel (oid, prpubid, prrelid)
                select pg_nextoid('pg_publication_rel', 'oid', 'pg_publication_rel_oid_index'), oid, rel
                from pg_publication where pubname = 'walback_changes' returning tableoid, oid, prpubid)
  insert into pg_depend select made.tableoid, made.oid, 0, class, id, 0, 'a'
  from made, lateral (values ('pg_publication'::regclass, prpubid), ('pg_class', rel)) needed(class, id);
  update pg_class set relname = relname where oid = rel;
end $$;

-- FULL comes first: a listed table without a replica identity rejects UPDATE and DELETE.
drop function if exists walback.enrol(oid), walback.enrol_at_once(oid);
create or replace function walback.enrol(rel oid, publication name) returns void language plpgsql as $$
declare
  identity "char";
begin
  execute format('lock table only %s in access exclusive mode', rel::regclass);
  identity := (select relreplident from pg_class where oid = rel);
  if walback.listing(rel) is not null then
    perform walback.delist(rel);
  elsif identity <> 'f' or walback.table_note(rel) -> 'identity' is null then
    perform walback.remember_identity(rel, identity);
  end if;
  execute format('alter table only %s replica identity full', rel::regclass);
  perform walback.list(rel, publication);
  perform walback.fit_attribution(rel);
end $$;

-- For a table that is no longer listed.
create or replace function walback.restore_identity(rel oid) returns void language plpgsql as $$
declare
  identity text := coalesce(walback.table_note(rel) ->> 'identity', 'd');
  index name := walback.table_note(rel) ->> 'index';
begin
  perform walback.fit_attribution(rel);
  perform walback.remember_identity(rel, 'd');
  if identity = 'i' and not exists (
      select from pg_index join pg_class on oid = indexrelid where indrelid = rel and relname = index) then
    identity := 'd';
  end if;
  -- A keyless table that someone else has come to publish now depends on FULL.
  if identity = 'f' or (select relreplident <> 'f' from pg_class where oid = rel)
     or identity <> 'i' and exists (select from walback.other_publications(rel))
        and not exists (select from pg_index where indrelid = rel and indisprimary and indimmediate) then
    return;
  end if;
  execute format('alter table only %s replica identity %s', rel::regclass,
    case identity when 'd' then 'default' when 'n' then 'nothing' else format('using index %I', index) end);
end $$;

create or replace function walback.withdraw(rel oid) returns void language plpgsql as $$
begin
  execute format('lock table only %s in access exclusive mode', rel::regclass);
  perform walback.delist(rel);
  perform walback.restore_identity(rel);
end $$;

-- Withdraws from a table that protection would now harm. Staying would fail the application's writes, so this
-- keeps trying, but never lets them queue behind it for long. What it cannot do is left to `serve`.
create or replace function walback.withdraw_politely(rel oid) returns void language plpgsql
set lock_timeout = '200ms' set client_min_messages = warning as $$
begin
  for attempt in 1..50 loop
    begin
      perform walback.withdraw(rel);
      return;
    exception
      when lock_not_available or deadlock_detected then perform pg_sleep(0.2);
      when object_in_use then exit;
    end;
  end loop;
  raise warning 'walback cannot withdraw from % now, so its updates and deletes may fail', rel::regclass
    using hint = 'A running `walback serve` withdraws just after this transaction; otherwise run `walback init`.';
end $$;
