set datestyle = iso; set intervalstyle = postgres; set timezone = 'UTC'; set extra_float_digits = 3; set bytea_output = hex;
create temp view own as
select oid, oid::regclass::text as name from pg_class
where relkind = 'r' and relpersistence <> 't' and oid >= 16384;

select name || ' ' || pg_get_constraintdef(k.oid) from own join pg_constraint k on conrelid = own.oid;
select name || ' trigger ' || tgname || ' ' || tgenabled::text from own join pg_trigger on tgrelid = own.oid where not tgisinternal;
select format('select %L || '' '' || translate(left(row(r.*)::text, 150), e''\n'', '' '') || '' '' || md5(row(r.*)::text) from only %s r', name, name)
from own \gexec
