-- A column that a trigger works out from the selected one goes back with it. Another of the same update stays.
-- undo: --column page.title
--: setup
create table page (id int primary key, title text, slug text, rank int);
create function slug() returns trigger language plpgsql as $$ begin new.slug := lower(new.title); return new; end $$;
create trigger slug before insert or update on page for each row execute function slug();
insert into page values (1, 'Home', null, 1);
--: bad
update page set title = 'X', rank = 2;
--: expected
update page set rank = 2;
