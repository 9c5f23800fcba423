-- undo: --carry "post.hidden_on=case when is_hidden then since end" --carry "post.code=left(slug, 5)"
--: setup
create table post (id int primary key, hidden_on date, code varchar(5));
insert into post values (1, '2024-01-01', 'a'), (2, null, 'b');
--: bad
alter table post add is_hidden bool, add since date, add slug text, drop hidden_on, drop code;
--: later
update post set is_hidden = false where id = 1;
update post set is_hidden = true, since = '2025-01-01', slug = 'a"b\c-d' where id = 2;
--: expected
update post set hidden_on = null where id = 1;
update post set hidden_on = '2025-01-01', code = 'a"b\c' where id = 2;
