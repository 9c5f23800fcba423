-- refused: tag_pkey
--: setup
create table tag (id int not null, v text);
insert into tag values (1, 'a'), (1, 'b');
--: bad
delete from tag where v = 'b';
--: later
alter table tag add primary key (id);
