-- The bad work and a later write to another column both set updated_at.
--: setup
create table u (id int primary key, email text, logins int default 0, updated_at timestamptz default now());
create function touch() returns trigger language plpgsql as $$ begin new.updated_at=now(); return new; end $$;
create trigger touch before update on u for each row execute function touch();
insert into u(id,email) values (1,'a'),(2,'b');
--: bad
update u set email=null;
--: later
update u set logins=logins+1 where id=1;
--: probe
alter table u drop updated_at;
