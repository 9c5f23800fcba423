-- Damaged rows were moved to an archive.
-- doubt: moved to public.old_letter
--: setup
create table letter (id int primary key, body text);
create table old_letter (like letter);
insert into letter values (1, 'a'), (2, 'b');
--: bad
update letter set body = 'x';
--: later
with moved as (delete from letter where id = 1 returning *) insert into old_letter select * from moved;
--: expected
delete from letter where id = 1;
insert into old_letter values (1, 'x');
