--: setup
create table team (id int primary key);
create table seat (team int references team) partition by list (team);
create table seat1 partition of seat default;
create table desk (team int references team);
create function nothing() returns trigger language plpgsql as 'begin return new; end';
create trigger watch before insert on seat for each row execute function nothing();
--: bad
alter table desk disable trigger all;
alter table seat1 disable trigger watch;
--: probe
create table disabled as select count(*) from pg_trigger where tgenabled <> 'O';
