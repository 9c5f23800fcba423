set datestyle = iso; set intervalstyle = postgres; set timezone = 'UTC'; set extra_float_digits = 3; set bytea_output = hex;
create temp view own as
  select oid, oid::regclass::text as name from pg_class
  where relkind = 'r' and relpersistence <> 't' and oid >= 16384 and relnamespace::regnamespace::text <> 'walback';

select name || ' ' || pg_get_constraintdef(k.oid) from own join pg_constraint k on conrelid = own.oid;
select name || ' trigger ' || tgname || ' ' || tgenabled::text from own join pg_trigger on tgrelid = own.oid
where not tgisinternal and tgname !~ '^walback_';
-- Columns go by name. Their order is part of the definitions.
select format('select %L || '' '' || translate(left(r, 150), e''\n'', '' '') || '' '' || md5(r) from (select row(%s)::text from only %s) s(r)',
  name, (select string_agg(quote_ident(attname), ', ' order by attname) from pg_attribute
         where attrelid = own.oid and attnum > 0 and not attisdropped), name)
from own \gexec
