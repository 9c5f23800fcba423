-- Values travel as text, so every connection must print and read them alike, whatever the database's defaults are.
set datestyle = 'ISO, MDY';
set intervalstyle = postgres;
set extra_float_digits = 3;
set timezone = 'UTC';
set bytea_output = hex;
set lc_monetary = 'C';
set search_path = pg_catalog, pg_temp;
-- SQL_ASCII may hold any bytes, and asking for UTF8 would make the server refuse to send them.
set client_encoding = 'UTF8';
select set_config('client_encoding', 'SQL_ASCII', false) where getdatabaseencoding() = 'SQL_ASCII';
set xmloption = content;
set array_nulls = on;
set standard_conforming_strings = on;
set quote_all_identifiers = off;
set row_security = off;
-- Limits meant for the application would cut a repair short.
set statement_timeout = 0;
set lock_timeout = 0;
set idle_in_transaction_session_timeout = 0;
set idle_session_timeout = 0;
set default_transaction_isolation = 'read committed';
set default_transaction_read_only = off;
set jit = off;
-- The planner would evaluate what it can of a partition's CHECK constraints, which are its owner's code.
set constraint_exclusion = off;
select set_config(name, '0', false) from pg_settings where name = 'transaction_timeout';
