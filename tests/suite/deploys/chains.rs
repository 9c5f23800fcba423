//! Later data that a second deploy, or the undo of one, has moved to another place.

use crate::support::{Rig, assert_same};

const PEOPLE: &str = "create table p (id serial primary key, name text, n int default 0);
    insert into p (name) values ('a b c'), ('d e f'), ('g h i');
    create table schema_migrations (version text primary key); insert into schema_migrations values ('1')";

fn migrate(rig: &Rig, version: u32, work: &str) {
    rig.db.commit(&format!("{work}; insert into schema_migrations values ('{version}')"));
}

fn copy(from: &str, to: &str) -> String {
    format!("alter table p add {to} text; update p set {to} = {from}; alter table p drop {from}")
}

fn swap(old: &str) -> String {
    format!(
        "create table fresh (like p including all); insert into fresh table p; alter sequence p_id_seq owned by fresh.id;
         alter table p rename to {old}; alter table fresh rename to p"
    )
}

#[test]
fn what_the_next_deploy_copied_is_later_data() {
    let rig = Rig::new(PEOPLE);
    let Rig { walback, db, .. } = &rig;
    migrate(&rig, 2, "alter table p add x text; create table t (id int primary key)");
    db.psql("update p set x = 'precious' where id = 1; insert into t values (7)");
    migrate(&rig, 3, &format!("{}; create table u as table t; drop table t", copy("x", "y")));
    walback.run(&["undo", "--back-to", "1"]).exits(3).says(&["public.p.y", "public.u"]);
    walback.undo(&["--back-to", "1", "--save-later", "saved"]).exits(0);
    assert_eq!([db.rows("saved.p"), db.rows("saved.u")], ["(1,precious)", "(7)"]);
}

#[test]
fn it_is_carried_and_saved_from_a_rebuilt_table() {
    let rig = Rig::new(PEOPLE);
    let Rig { walback, db, .. } = &rig;
    let split = "update p set f = split_part(name, ' ', 1), l = split_part(name, ' ', 2); alter table p drop name";
    migrate(&rig, 2, &format!("alter table p add f text, add l text, add x text; {split}"));
    db.psql("update p set f = 'Z' where id = 1; update p set x = 'precious' where id = 2");
    migrate(&rig, 3, &format!("{}; drop table p_old", swap("p_old")));
    walback.undo(&["--back-to", "1", "--carry", "p.name=concat_ws(' ', f, l)", "--save-later", "saved"]).exits(0);
    assert_eq!(db.psql("select name from p order by id"), "Z b\nd e f\ng h i");
    assert_eq!(db.rows("saved.p"), "(2,precious)");
}

#[test]
fn deploys_are_undone_one_by_one_with_their_copies() {
    let columns = [copy("name", "nm"), copy("nm", "name2")];
    let tables = [swap("p_1"), swap("p_2")];
    for (steps, column) in [(columns, "name2"), (tables, "name")] {
        let rig = Rig::new(PEOPLE);
        let Rig { walback, db, .. } = &rig;
        let schema = db.definitions();
        migrate(&rig, 2, &steps[0]);
        migrate(&rig, 3, &steps[1]);
        db.psql(&format!("update p set {column} = 'X' where id = 1; insert into p ({column}) values ('N')"));
        db.psql("delete from p where id = 2");
        walback.undo(&["--migration", "3"]).exits(0);
        walback.undo(&["--migration", "2"]).exits(0);
        assert_eq!(db.psql("select id, name from p order by id"), "1|X\n3|g h i\n4|N", "{steps:?}");
        assert_same(&db.definitions(), &schema);
    }
}

#[test]
fn a_column_gets_its_place_back_after_two_undos() {
    let rig = Rig::new(PEOPLE);
    let before = rig.db.everything();
    migrate(&rig, 2, &format!("{}; alter table p rename nm to name", copy("name", "nm")));
    migrate(&rig, 3, "alter table p drop name");
    rig.walback.undo(&["--migration", "3"]).exits(0);
    rig.walback.undo(&["--migration", "2"]).exits(0);
    assert_same(&rig.db.everything(), &before);
}

#[test]
fn a_twin_that_an_undo_left_in_place_still_holds_later_data() {
    let rig = Rig::new(PEOPLE);
    migrate(&rig, 2, "alter table p add x text");
    rig.db.psql("update p set x = 'precious' where id = 1");
    migrate(&rig, 3, &format!("{}; alter table p rename y to x", copy("x", "y")));
    rig.walback.undo(&["--migration", "3"]).exits(0);
    rig.walback.undo(&["--migration", "2", "--save-later", "saved"]).exits(0);
    assert_eq!(rig.db.rows("saved.p"), "(1,precious)");
}

#[test]
fn what_an_undo_carried_is_a_later_write_for_the_next() {
    let rig = Rig::new(PEOPLE);
    migrate(&rig, 2, &format!("{}; alter table p rename nm to name", copy("name", "nm")));
    migrate(&rig, 3, &copy("name", "title"));
    rig.db.psql("update p set title = 'X' where id = 1");
    rig.walback.undo(&["--migration", "3", "--carry", "p.name=lower(title)"]).exits(0);
    let refusal = rig.walback.run(&["undo", "--migration", "2", "--execute", "--yes"]).exits(3);
    super::paste(&rig.walback, &refusal).exits(0);
    assert_eq!(rig.db.psql("select name from p order by id"), "x\nd e f\ng h i");
}
