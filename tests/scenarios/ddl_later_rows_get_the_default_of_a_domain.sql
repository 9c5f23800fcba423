--: setup
create domain grade as text not null default 'b';
create table item (id int primary key, grade grade);
insert into item values (1, 'a');
--: bad
drop domain grade cascade;
--: later
insert into item values (2);
