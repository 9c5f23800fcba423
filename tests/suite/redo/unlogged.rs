//! A table that was unlogged on a target's way.

use crate::support::{Db, Rig, assert_same};

const TABLES: &str = "create table person (id int primary key, name text); insert into person values (1, 'a'), (2, 'b');
    create table staging (id int primary key, person int references person, twice int generated always as (id * 2) stored);
    insert into staging values (1, 1), (2, 1);
    create table lines (line text); create table tree (n int) partition by list (n);
    create table one partition of tree for values in (1); create table two partition of tree for values in (2);
    insert into tree values (1), (2); create unlogged table born (n int); insert into born values (1)";
const LOAD: &str = "alter table staging set unlogged; delete from staging where id = 2;
    insert into staging values (3, 1), (4, 1); alter table staging set logged";

#[test]
fn its_rows_come_from_the_next_copy_however_late_that_is_taken() {
    let Rig { mut walback, db, cluster } = Rig::new(TABLES);
    let (copy, control) = (walback.restored(&cluster, "copy"), Db::create(&cluster, "control", TABLES));
    let on_both = |work: &str| [&db, &control].map(|own| own.psql(work));
    on_both("insert into born values (2); alter table born set logged");
    let follower = Db::create(&cluster, "follower", "");
    walback.run(&["follow", "add", "f", "--load", "--target", &follower.url]).exits(0);
    walback.stop();
    let earlier = db.commit("update person set name = 'bad'");
    on_both(LOAD);
    on_both(
        "begin; insert into lines values ('x'); alter table lines set unlogged; insert into lines values ('x'), (null);
           alter table lines set logged; insert into lines values ('x'); commit;
         alter table one set unlogged; insert into tree values (1), (2); alter table one set logged;
         update staging set person = 2 where id = 3; delete from lines where line is null",
    );
    let later = db.commit("delete from staging where id = 4");
    walback.start();

    let except = format!("xid={earlier},{later}");
    let before = copy.everything();
    walback.run(&["redo", "--dry-run", "--target", &copy.url, "--except", &except]).exits(0);
    assert_same(&copy.everything(), &before);
    walback.redo(&copy, &["--except", &except]).exits(0).says(&["public.staging was unlogged"]);
    assert_same(&copy.everything(), &control.everything());

    db.psql("insert into lines values ('last')");
    follower.wait_until("exists (select from lines where line = 'last')");
    ["staging", "lines", "tree"].iter().for_each(|table| assert_eq!(follower.rows(table), db.rows(table)));
}

#[test]
fn it_is_refused_where_work_that_is_left_out_may_have_shaped_them() {
    let Rig { walback, db, cluster } = Rig::new(&format!(
        "{TABLES}; drop table born;
         create function note() returns trigger language plpgsql as 'begin insert into lines values (new.name); return new; end';
         create trigger note after insert on person for each row execute function note()"
    ));
    let copy = walback.restored(&cluster, "copy");
    let (untouched, earlier) = (copy.everything(), db.commit("update staging set person = 2 where id = 1"));
    let command = db.commit("create function twice(int) returns int language sql as 'select $1 * 2'");
    let moved = db.commit("insert into person values (9, 'i')");
    let elsewhere = db.commit("delete from tree");
    db.psql("alter table staging set unlogged");
    let (start, within) = (db.lsn(), db.commit("delete from staging; update person set name = 'bad'"));
    db.psql("alter table staging set logged");
    db.psql("alter table lines set unlogged; insert into person values (3, 'c'); alter table lines set logged");
    for (flag, value, words) in [
        ("--except", format!("xid={earlier}"), "which may have changed it"),
        ("--except", format!("xid={command}"), "which may have changed it"),
        ("--except", format!("xid={moved} table=person"), "which may have changed it"),
        ("--except", format!("xid={within}"), "public.staging was not protected"),
        ("--except", format!("from-lsn={start} op=update"), "public.staging was not protected"),
        ("--except", format!("xid={elsewhere}"), "trigger note"),
        ("--stop-at", start.clone(), "public.staging was not protected"),
        ("--ddl", "off".into(), "was not protected"),
    ] {
        walback.redo(&copy, &[flag, &value]).exits(3).says(&[words, "--except table="]);
        assert_same(&copy.everything(), &untouched);
    }

    copy.psql("alter table staging add own text default 'kept'");
    walback.redo(&copy, &[]).says(&["with the same columns"]);
    assert_eq!(
        copy.psql("select count(own), (select count(*) from pg_class where relpersistence = 'u') from staging"),
        "2|0"
    );
    copy.psql("alter table staging drop own");
    walback.redo(&copy, &[]).exits(0);
    assert_same(&copy.everything(), &db.everything());
}

#[test]
fn a_parent_and_its_child_are_loaded_together_and_get_new_constraints() {
    let Rig { walback, db, cluster } =
        Rig::new(&format!("{TABLES}; drop table born; insert into person values (3, null)"));
    let copy = walback.restored(&cluster, "copy");
    db.psql(
        "alter table staging set unlogged; alter table person set unlogged;
         update person set name = 'c' where id = 3; insert into staging values (3, 3);
         alter table person alter name set not null, add born date; create table since (n int);
         alter table person set logged; alter table staging set logged",
    );
    walback.redo(&copy, &[]).exits(0);
    assert_same(&copy.everything(), &db.everything());

    // A change that does not fit shows only once the table has been emptied.
    let before = copy.rows("staging");
    copy.psql("alter table since add constraint small check (n < 9)");
    db.psql("alter table staging set unlogged; insert into since values (9); alter table staging set logged");
    db.psql("delete from since");
    walback.redo(&copy, &[]).exits(3).says(&["which may have changed it"]);
    assert_eq!(copy.rows("staging"), before);
    copy.psql("alter table since drop constraint small");
    walback.redo(&copy, &[]).exits(0);

    walback.run(&["init", "--no-copies", "lines"]).exits(0);
    db.psql("insert into since values (1); alter table lines set unlogged; alter table lines set logged");
    walback.redo(&copy, &[]).exits(3).says(&["there is none"]);
    assert_eq!(copy.rows("since"), "");
}
