--: setup
select format('alter database %I set timezone = ''Europe/Berlin''', current_database()) \gexec
create table visit (id int primary key, local timestamp, instant timestamptz);
create table hit (local timestamp);
insert into visit values (1, '2020-06-01 12:00', '2020-06-01 12:00+00');
insert into hit values ('2020-06-01 12:00');
--: bad
alter table visit alter local type timestamptz, alter instant type timestamp;
alter table hit alter local type timestamptz;
--: later
insert into visit values (2, '2021-01-01 12:00', '2021-01-01 12:00');
insert into hit values ('2021-01-01 12:00');
