-- The twin of a key was filled by a rewrite, so the journal cannot say which old key a later child means.
-- undo: --columns-last
-- refused: whose values go back to other ones
--: setup
create table seat (no int primary key, name text unique);
create table ticket (id int primary key, seat int references seat);
insert into seat values (2, 'front'), (1, 'back');
--: bad
begin;
alter table seat add twin serial;
alter table ticket drop constraint ticket_seat_fkey;
alter table seat drop no;
alter table seat rename twin to no;
alter table seat add primary key (no);
alter table ticket add foreign key (seat) references seat;
commit;
--: later
insert into ticket select 1, no from seat where name = 'front';
