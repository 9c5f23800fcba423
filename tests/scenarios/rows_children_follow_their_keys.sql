-- Two rooms traded numbers. Later rows, and the rows that refer to those, mean the room and not its number.
-- redo: no
--: setup
create table room (no int primary key, name text);
create table desk (room int references room on update cascade, place int, primary key (room, place));
create table lamp (room int, place int, foreign key (room, place) references desk on update cascade);
insert into room values (1, 'blue'), (2, 'red');
insert into desk values (1, 1);
--: bad
update room set no = no + 10;
update room set no = 13 - no;
--: later
insert into desk select no, 5 from room where name = 'red';
insert into lamp select room, place from desk where place = 5;
