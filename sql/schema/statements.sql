-- The text of a command. It is all that tells what a GRANT has changed, or what a command is about to.

-- A regular expression for the literals and comments that `text` can hold. It has a branch for each dollar quote, since a
-- back reference would be slow.
create or replace function walback.literal_or_comment(text text) returns text language plpgsql immutable as $$
declare
  comment constant text := '/\*(?:[^*/]|\*(?!/)|/(?!\*)%s)*\*/';
  pattern text := $r$'[^']*'|\m[eE]'(?:[^'\\]|\\.|'')*'(?!')|--[^\n\r]*(?:[\n\r]|$)|$r$ || format(comment, '|' || format(comment, ''));
begin
  if strpos(text, '$') = 0 then
    return pattern;
  end if;
  return concat(pattern, (select string_agg(format('|\Y\$%1$s\$(?:[^$]|\$(?!%1$s\$))*\$%1$s\$', tag), '') from (
    select distinct btrim(quote[1], '$') from regexp_matches(text, '\$(?:[A-Za-z_]\w*)?\$', 'g') quote limit 20) quotes(tag)));
end $$;

-- A statement without its literals and comments.
create or replace function walback.words(statement text) returns text language plpgsql immutable as $$
begin
  if statement ~ '[''$]|--|/\*' then
    return regexp_replace(statement, '((?:"[^"]*")+)|' || walback.literal_or_comment(statement), '\1 ', 'g');
  end if;
  return statement;
end $$;

-- Where the schema changes of a query string lie, each as its first byte and its length. None if they cannot be followed:
-- a ROLLBACK also takes back the count of those that have run.
create or replace function walback.commands_in(query text) returns text language plpgsql immutable as $$
declare
  skipped constant text := walback.literal_or_comment(query);
  statement constant text := $r$(?:[^;'"$/eE-]|\Y[eE]|\m[eE](?!')|"[^"]*"|-(?!-)|/(?!\*)|\M\$|\$(?=\d)|$r$ || skipped || ')+;?|;';
begin
  return (
    select case when sum(length) = octet_length(query)
                 and coalesce(min(n) filter (where verb in ('rollback', 'abort')) > max(n) filter (where is_command), true)
                then string_agg(concat(finish - length + 1, ':', length), ' ' order by n) filter (where is_command) end
    from (select n, octet_length(piece[1]), sum(octet_length(piece[1])) over (order by n),
                 lower(substring(piece[1] from '^(?:\s|' || skipped || ')*([A-Za-z]+)'))
          from regexp_matches(query, statement, 'g') with ordinality pieces(piece, n)) placed(n, length, finish, verb),
         lateral (select verb in ('create', 'alter', 'drop', 'grant', 'revoke', 'comment', 'refresh', 'security', 'import')) v(is_command));
end $$;

-- The statement of the client's query string that is running. The string is read once, however many commands it has.
-- Where they cannot be told apart, it is the whole string.
create or replace function walback.running_statement(tag text, is_over bool) returns text language plpgsql as $$
declare
  sent constant text := extract(epoch from statement_timestamp());
  commands text := current_setting('walback.commands', true);
  tag_words constant text[] := (string_to_array(lower(tag), ' '))[1:2];
  query bytea;
  place text;
  statement text;
  head text[];
begin
  if split_part(commands, ' ', 1) is distinct from sent then
    if current_query() !~ ';\s*\S' then
      return current_query();
    end if;
    commands := set_config('walback.commands', concat_ws(' ', sent, walback.commands_in(current_query())), false);
    perform set_config('walback.next_command', '2', false);
  end if;
  query := convert_to(current_query(), getdatabaseencoding());
  for at in current_setting('walback.next_command')::int..2147483647 loop
    place := split_part(commands, ' ', at);
    exit when place = '' or tag in ('SELECT INTO', 'REINDEX');
    statement := ltrim(convert_from(substr(query, split_part(place, ':', 1)::int, split_part(place, ':', 2)::int),
                                    getdatabaseencoding()), e' \t\r\n');
    head := (array_remove(regexp_split_to_array(lower(left(walback.words(statement), 200)), '\W+'), ''))[1:6];
    if head[1] = tag_words[1] and head @> tag_words then
      perform set_config('walback.next_command', (at + is_over::int)::text, false);
      return statement;
    elsif head[2] = 'extension' then
      -- The commands of its script have no text of their own.
      return statement;
    end if;
  end loop;
  return current_query();
end $$;

-- Finds what `statement` returns. `current_query` has only the outermost statement when a function or a DO block runs it.
create or replace function walback.find_statement(event text, tag text) returns void language plpgsql as $$
declare
  stack text;
begin
  get diagnostics stack = pg_context;
  stack := substring(stack from '\n[^\n]*on_ddl\(\)[^\n]*\n(.*)$');
  stack := set_config('walback.statement', case when stack is null then walback.running_statement(tag, event = 'ddl_command_end')
                                                else coalesce(substring(stack from '^SQL statement "(.*?)"\nPL/'), '') end, true);
end $$;

-- The command's own text, if that is known.
create or replace function walback.statement() returns text language sql as $$
  select nullif(current_setting('walback.statement', true), '')
$$;

-- The same, unless it may hold a password.
create or replace function walback.showable() returns text language sql as $$
  select case when walback.statement() !~* 'password\s*(=|e?''|u&''|\$)|://[^\s/]*:[^\s/]*@' then walback.statement() end
$$;

create or replace function walback.command_role() returns name language sql stable as $$
  select coalesce(nullif(current_setting('role'), 'none'), session_user)
$$;

create or replace function walback.command_path() returns text language sql as $$
  select replace(current_setting('walback.command_path', true), '"$user"', quote_ident(walback.command_role()))
$$;

-- A regular expression for a name, with or without its schema.
create or replace function walback.name_pattern() returns text language sql immutable as $$
  select '(?:(?:(?:"[^"]+")+|[^\x01-@[-^`{-\x7f][^\x01-#%-/:-@[-^`{-\x7f]*)\s*\.\s*)*(?:(?:"[^"]+")+|[^\x01-@[-^`{-\x7f][^\x01-#%-/:-@[-^`{-\x7f]*)'
$$;

-- Every word as a name, with the schemas in which the command would look for it.
create or replace function walback.names_in(words text, out name name, out schemas oid[]) returns setof record
language plpgsql stable rows 10 as $$
declare
  path oid[] := array(
    select case listed when 'pg_temp' then pg_my_temp_schema() else (
      select oid from pg_namespace where nspname = listed and (
        has_schema_privilege(walback.command_role(), oid, 'usage') or walback.statement() is distinct from current_query())) end
    from regexp_matches(walback.command_path(), '"((?:[^"]|"")*)"|([^,\s]+)', 'g') item,
         cast(coalesce(replace(item[1], '""', '"'), lower(item[2])) as name) typed(listed));
begin
  path := array(select unnest(array[pg_my_temp_schema(), 'pg_catalog'::regnamespace::oid]) implied except all select unnest(path) order by 1 desc) || path;
  return query
  select parts[cardinality(parts)]::name, case when cardinality(parts) = 1 then path else array(
           select oid from pg_namespace where nspname = parts[cardinality(parts) - 1]::name) end
  from regexp_matches(words, walback.name_pattern(), 'g') typed, parse_ident(typed[1]) parts;
end $$;

create or replace function walback.relations_in(words text) returns oid[] language plpgsql stable as $$
begin
  return array_remove(array(
    select (select c.oid from unnest(schemas) with ordinality s(id, n), lateral (
              select oid from pg_class where (relname, relnamespace) = (name, s.id)
              union all select to_regclass(format('%s.%I', s.id::regnamespace, name))::oid
              where walback.has_old_snapshot() and s.id <> 0 and has_schema_privilege(s.id, 'usage') offset 0) c
            where c.oid is not null order by n limit 1)
    from walback.names_in(words)), null);
end $$;

create or replace function walback.schemas_in(words text) returns oid[] language plpgsql stable as $$
begin
  return array(select oid from pg_namespace where nspname = any(array(select name from walback.names_in(words))));
end $$;
