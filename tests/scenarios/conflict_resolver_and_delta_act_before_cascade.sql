-- undo: --resolver doc=join_both --delta doc.n --on-conflict cascade
--: setup
create table doc (id int primary key, n int, v text);
create table payment (id int primary key);
insert into doc values (1, 1, 'a');
create function join_both(before doc, bad doc, current doc) returns doc language plpgsql as $$
begin current.v := before.v || current.v; return current; end $$;
--: bad
update doc set n = n + 77, v = 'bad';
--: later
begin;
update doc set n = n + 1, v = 'b';
insert into payment values (1);
commit;
--: expected
update doc set n = n + 1, v = 'ab';
insert into payment values (1);
