-- Time stamps, an audit trigger, a counter and a job queue go on beside the damage.
--: setup
create table item (id int primary key, price int, views int default 0, updated_at timestamptz);
create table audit (item int, op text);
create table job (id int primary key, what text);
create function record() returns trigger language plpgsql as $$
begin insert into audit values (old.id, tg_op); return null; end $$;
create trigger record after update or delete on item for each row execute function record();
insert into item (id, price) select g, g from generate_series(1, 4) g;
insert into job values (1, 'mail');
--: bad
update item set price = 0;
--: later
update item set views = views + 1, updated_at = now() where id = 1;
delete from item where id = 2;
insert into job values (2, 'bill');
delete from job where id = 1;
--: probe
update item set updated_at = 'epoch' where updated_at is not null;
