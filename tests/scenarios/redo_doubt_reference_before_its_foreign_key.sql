-- A later child got its foreign key only afterwards.
-- undo: no
-- doubt: later referred to keys
--: setup
create table payer (id int primary key, name text);
create table memo (id int primary key, payer int);
insert into payer values (1,'a'),(2,'b');
--: bad
begin; update payer set id=id+10; update payer set id=13-id; commit;
--: later
insert into memo select 1,id from payer where name='a';
alter table memo add foreign key (payer) references payer;
--: expected
insert into memo values (1, 2);
alter table memo add foreign key (payer) references payer;
