-- What an ALWAYS trigger billed is in the journal.
--: setup
create table ride (id int primary key);
create table bill (ride int);
create function bill() returns trigger language plpgsql as $$ begin insert into public.bill values (new.id); return null; end $$;
create trigger bill after insert on ride for each row execute function bill();
alter table ride enable always trigger bill;
insert into ride values (1);
--: bad
delete from ride;
--: later
insert into ride values (2);
