-- The original was kept, and children were pointed at the shadow. Its sequence must get past the later rows.
-- redo: no
--: setup
create table film (id serial primary key, title text, score numeric(3, 1), cut text default 'full');
create table showing (id int primary key, film int constraint showing_film references film);
insert into film (title, score) values ('a', 7.4), ('b', 6.6), ('c', 5.5);
--: bad
create table film_new (id serial primary key, title text, score numeric(3, 0));
insert into film_new select id, title, score from film;
select setval('film_new_id_seq', 3);
begin;
alter table film rename to film_old;
alter table film_new rename to film;
alter table showing drop constraint showing_film, add constraint showing_film foreign key (film) references film;
commit;
--: later
update film set title = 'A' where id = 1;
update film set id = 0 where id = 2;
update film set title = 'B' where id = 0;
delete from film where id = 3;
insert into film (title, score) values ('d', 9), ('e', 1);
delete from film where title = 'd';
insert into showing values (1, 5), (2, 0);
--: probe
insert into film (title) values ('f');
