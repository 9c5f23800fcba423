//! What does not fit a target.

use serde_json::{Value, json};

use super::ITEMS;
use crate::support::{Rig, assert_same};

#[test]
fn changes_are_listed_exported_and_retried_in_order_after_a_restart() {
    let Rig { mut walback, db, cluster } = Rig::new(ITEMS);
    let copy = walback.restored(&cluster, "copy");
    let bad = db.commit("delete from item where id = 1");
    let mixed = db.commit("insert into item values (1, 'new'); update item set n = 5 where id = 2");
    db.psql("update item set n = 1 where id = 1; update item set name = 'a', n = 1 where id = 3; update item set n = 2 where id = 3");
    let job = walback.redo(&copy, &["--set-aside", "change", "--except", &format!("xid={bad}")]).exits(4).json();
    assert_eq!(job["redo"]["applied_in_part"]["xids"], json!([mixed]));
    assert_eq!(copy.rows("item"), "(1,a,0) (2,b,5) (3,c,2)");

    walback.kill();
    walback.start();
    walback.run(&["set-aside", "list"]).exits(0).says(&[
        "item_pkey",
        "the insert of its row was set aside",
        "item_name_key",
    ]);
    let exported = walback.run(&["set-aside", "export", "--target", &copy.url]).exits(0).stdout;
    let changes: Vec<Value> = exported.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!((changes.len(), &changes[0]["after"]), (3, &json!({ "id": "1", "name": "new", "n": "0" })));
    assert_eq!(walback.all("/v1/set-aside?limit=1"), changes);
    walback.run(&["set-aside", "retry"]).exits(4).says(&["Applied 0 changes"]);
    copy.psql("delete from item where id = 1");
    walback.run(&["set-aside", "retry"]).exits(0).says(&["Applied 3 changes"]);
    db.psql("update item set n = n + 1");
    walback.redo(&copy, &[]).exits(0);
    assert_same(&copy.everything(), &db.everything());
}

#[test]
fn a_discarded_insert_still_keeps_its_updates_off_the_old_row() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    let copy = walback.restored(&cluster, "copy");
    let bad = db.commit("truncate item");
    db.psql("insert into item values (1, 'new')");
    walback.redo(&copy, &["--set-aside", "change", "--except", &format!("xid={bad}")]).exits(4);
    walback.run(&["set-aside", "discard"]).exits(2);
    walback.run(&["set-aside", "discard", "--id", "999999"]).exits(2);
    walback.run(&["set-aside", "discard", "--all"]).exits(0).says(&["Discarded 1 change"]);
    db.psql("update item set n = 9");
    walback.redo(&copy, &["--set-aside", "change"]).exits(4);
    assert_eq!(copy.rows("item"), "(1,a,0) (2,b,0) (3,c,0)");
}

#[test]
fn a_whole_transaction_can_be_set_aside() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    let copy = walback.restored(&cluster, "copy");
    copy.psql("alter table item add constraint small check (n < 10)");
    db.psql("update item set n = 1 where id = 1");
    db.commit("update item set n = 2 where id = 2; update item set n = 30 where id = 3");
    db.commit("alter table item add note text; update item set n = 40, note = 'x' where id = 1");
    db.psql("insert into item (name) values ('d')");
    let job = walback.redo(&copy, &["--set-aside", "transaction"]).exits(4).json();
    assert_eq!(
        (job["redo"]["applied_in_part"]["count"].clone(), copy.rows("item")),
        (json!(0), "(1,a,1) (2,b,0) (3,c,0) (4,d,0)".into())
    );
    copy.psql("alter table item drop constraint small");
    walback.run(&["set-aside", "retry"]).exits(0);
    assert_same(&copy.everything(), &db.everything());
}

#[test]
fn rows_that_the_target_rejects_are_found_among_many() {
    let Rig { walback, db, cluster } = Rig::new("create table reading (id int primary key, value text)");
    let copy = walback.restored(&cluster, "copy");
    copy.psql("alter table reading alter value type int using value::int");
    db.psql("insert into reading select n, case when n in (17, 900) then 'x' else n::text end from generate_series(1, 1000) n");
    db.psql("select format('insert into reading values (%s, %L)', n, case n when 1020 then 'y' else '1' end) from generate_series(1001, 1050) n \\gexec");
    let job = walback.redo(&copy, &["--set-aside", "change"]).exits(4).says(&["invalid input syntax"]).json();
    assert_eq!(
        (&job["redo"]["set_aside"]["changes"], copy.psql("select count(*) from reading")),
        (&json!(3), "1047".into())
    );
}

#[test]
fn among_many_updates_the_rest_are_written_once() {
    let Rig { walback, db, cluster } = Rig::new(
        "create table reading (value text, id int primary key); insert into reading select 'a', n from generate_series(1, 1000) n",
    );
    let copy = walback.restored(&cluster, "copy");
    copy.psql(
        "delete from reading where id = 5; alter table reading alter value type varchar(3), alter value set not null",
    );
    let steps =
        [("'b'", 1), ("case id when 7 then 'long' else 'c' end", 3), ("nullif('d', case id when 9 then 'd' end)", 5)];
    let held = ["b 999", "b 1,c 998", "c 1,d 998"];
    for ((value, set_aside), held) in steps.into_iter().zip(held) {
        db.psql(&format!("update reading set value = {value}"));
        assert_eq!(
            walback.redo(&copy, &["--set-aside", "change"]).exits(4).json()["redo"]["set_aside"]["changes"],
            set_aside
        );
        let counts = "select value || ' ' || count(*) from reading group by value order by value";
        assert_eq!(copy.psql(counts).replace('\n', ","), held);
    }
    walback.run(&["set-aside", "list"]).exits(0).says(&["id=7: value: 'b' -> 'long'"]);
}

#[test]
fn a_missing_table_column_and_command_wait_for_the_target_to_be_mended() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    let copy = walback.restored(&cluster, "copy");
    let migration = "alter table item add note text; create table tag (id int primary key, n int)";
    let bad = db.commit(migration);
    db.psql(
        "insert into item (name, note) values ('d', 'first'), ('e', null); update item set note = 'x', n = 1 where id = 1;
         insert into tag values (1, 0), (2, 0); update tag set n = 1; delete from tag where id = 2; create index on tag (n)",
    );
    walback.redo(&copy, &["--set-aside", "change", "--except", &format!("xid={bad}")]).exits(4).says(&[
        "column_missing",
        "table_missing",
        "CREATE INDEX",
    ]);
    assert_eq!(copy.rows("item"), "(1,a,1) (2,b,0) (3,c,0) (4,d,0) (5,e,0)");
    copy.psql(migration);
    walback.run(&["set-aside", "retry"]).exits(0);
    assert_same(&copy.everything(), &db.everything());
}
