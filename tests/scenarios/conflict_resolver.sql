-- The function merges one row, and leaves the other to the policy.
-- undo: --resolver doc=merge_doc --on-conflict keep-later
--: setup
create table doc (id int primary key, tags text[], size int generated always as (cardinality(tags)) stored, ok bool, pad char(3));
insert into doc values (1, '{a,b}', default, true, 'x'), (2, '{a}', default, true, 'x'), (3, '{z}', default, false, 'x');
create function merge_doc(before doc, bad doc, current doc) returns doc language plpgsql as $$
begin
  if before.size < 2 then return null; end if;
  current.tags := before.tags || current.tags[bad.size + 1:];
  return current;
end $$;
--: bad
update doc set tags = '{}';
--: later
update doc set tags = tags || 'c'::text where id < 3;
--: expected
update doc set tags = '{a,b,c}' where id = 1;
update doc set tags = '{c}' where id = 2;
