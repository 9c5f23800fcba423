//! Where a redo starts and stops, and what it refuses.

use serde_json::json;

use super::{ITEMS, base_backup};
use crate::support::{Db, Rig, Walback, server};

#[test]
fn the_wrong_target_is_refused_with_the_reason() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    walback.redo(&db, &[]).exits(3).says(&["target_is_source"]);
    walback
        .redo(&Db::from_url(&db.url.replace("127.0.0.1", "localhost")), &["--start-at", "now"])
        .exits(3)
        .says(&["target_is_source"]);
    walback
        .redo(&Db::create(&cluster, "unrelated", "create table other ()"), &["--start-at", "now"])
        .exits(3)
        .says(&["another_database"]);
    let twin = Walback::protect(&Db::create(&cluster, "twin", ITEMS));
    let foreign = twin.restored(&cluster, "foreign_copy");
    walback.redo(&foreign, &["--start-at", "now"]).exits(3).says(&["another_database", "it came from twin"]);
    walback.run(&["redo", "--target", "nowhere"]).exits(2).says(&["--named-target"]);
    walback.run(&["redo", "--target", "host=/nonexistent"]).exits(1).says(&["the target cannot be reached"]);
    for request in [
        json!({ "kind": "redo" }),
        json!({ "kind": "redo", "target": "a=b", "max_rows": 1 }),
        json!({ "kind": "undo", "target": "a=b" }),
    ] {
        assert_eq!(walback.http("POST", "/v1/plans", &request.to_string()).0, 400);
    }
}

#[test]
fn a_copy_older_than_the_journal_is_refused() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", ITEMS);
    let (mut target, long_ago) = (base_backup(&cluster, ""), db.lsn());
    let walback = Walback::protect(&db);
    target.start().unwrap();
    let copy = Db::at(&target, "live");
    copy.psql("select pg_promote()");
    walback.redo(&copy, &[]).exits(3).says(&["older than the journal"]);
    let by_hand = Db::create(&cluster, "by_hand", ITEMS);
    walback.redo(&by_hand, &["--start-at", &long_ago]).exits(3).says(&["older than the journal"]);
    walback.redo(&by_hand, &["--start-at", "FF/0"]).exits(3).says(&["newer than the journal"]);
}

#[test]
fn a_gap_on_the_way_is_refused_but_the_way_up_to_it_is_open() {
    let Rig { mut walback, db, cluster } = Rig::new(&format!("{ITEMS}; create table other (id int primary key)"));
    let copy = walback.restored(&cluster, "copy");
    db.psql("update item set n = 1; alter publication walback_changes drop table other");
    walback.run(&["init"]).exits(0);
    walback
        .redo(&copy, &[])
        .exits(3)
        .says(&["public.other was not protected all the way", "--except table=public.other"]);
    walback.kill();
    db.wait_until("select bool_and(not active) from pg_replication_slots");
    db.psql("select pg_drop_replication_slot(slot_name) from pg_replication_slots; update item set n = 2");
    walback.run(&["init"]).exits(0);
    walback.start();
    let refused = walback.redo(&copy, &["--except", "table=other"]).exits(3).says(&["a gap on the way"]).json();
    let stop = refused["error"]["hint"]
        .as_str()
        .unwrap()
        .split([' ', ','])
        .find(|word| word.contains('/'))
        .unwrap()
        .to_owned();
    walback.redo(&copy, &["--except", "table=other", "--stop-at", &stop]).exits(0);
    assert_eq!(copy.psql("select sum(n) from item"), "3");
}

#[test]
fn it_stops_where_it_is_told_and_catches_up_later() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", &format!("{ITEMS}; create sequence ticket"));
    let mut walback = Walback::new(&db.url);
    walback.env.push((
        "WALBACK_NAMED_TARGET",
        format!("spare={}", cluster.url("copy").replace("postgres@", "postgres:s3cret@")),
    ));
    walback.run(&["init"]).exits(0);
    walback.start();
    let copy = walback.restored(&cluster, "copy");
    let redo = |flags: &[&str]| walback.run(&[&["redo", "--target", "spare", "--execute", "--yes"], flags].concat());
    let first = db.commit("update item set n = 1");
    let time = db.psql("select clock_timestamp()");
    let bad = db.commit("update item set id = id + 10");
    db.psql("update item set n = 2");
    let lsn = db.lsn();
    db.psql("update item set n = 3 where id = 11; select setval('ticket', 70), setval('item_id_seq', 40)");

    redo(&["--stop-at", &time]).exits(0).says(&["1 transaction with 3 row changes"]);
    redo(&["--except", &format!("xid={first}")]).exits(3).says(&["the target has the work"]);
    redo(&["--stop-at", &lsn, "--except", &format!("xid={bad}")]).exits(0);
    assert_eq!(copy.rows("item"), "(1,a,2) (2,b,2) (3,c,2)");
    redo(&["--stop-at", &time]).exits(3).says(&["past the place"]);
    // The target remembers what it was spared, and its maintenance is left alone.
    copy.psql("alter table item add note text default 'kept'; create index on item (n)");
    redo(&[]).exits(0);
    assert_eq!(copy.rows("item"), "(1,a,3,kept) (2,b,2,kept) (3,c,2,kept)");
    assert_eq!(
        copy.psql("select nextval('ticket'), nextval('item_id_seq'), source from walback.progress"),
        "71|41|live"
    );
    assert!(["plan", "job"].iter().all(|noun| !walback.run(&[noun, "list", "--json"]).stdout.contains("s3cret")));
}

#[test]
fn schema_changes_that_the_target_has_already_are_accepted() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    let copy = walback.restored(&cluster, "copy");
    let migration =
        "create table tag (id int primary key); alter table item add note text; create index by_n on item (n);
                     alter table item rename name to title; alter table item alter n type bigint using n * 100;";
    copy.psql(migration);
    db.psql(&format!("update item set name = 'z', n = 2 where id = 1; {migration} update item set note = title; insert into tag values (1)"));
    walback.redo(&copy, &[]).exits(0);
    crate::support::assert_same(&copy.everything(), &db.everything());
}

#[test]
fn values_that_cannot_be_computed_again_come_from_a_later_copy() {
    let Rig { walback, db, cluster } =
        Rig::new(&format!("{ITEMS}; create table bag as select 1 as n from generate_series(1, 3)"));
    let copy = walback.restored(&cluster, "copy");
    db.commit(
        "alter table item add token uuid unique default gen_random_uuid(), alter n type int using random() * 1e6;
         alter table bag add id int generated always as identity primary key;
         delete from item where id = 1; update item set id = 7 where id = 2; insert into item (name) values ('d')",
    );
    walback.redo(&copy, &[]).exits(0);
    crate::support::assert_same(&copy.everything(), &db.everything());
    db.commit("alter table item add luck float default random(); truncate item");
    walback.redo(&copy, &[]).exits(3).says(&["values_unknown", "public.item (luck)"]);
}

#[test]
fn a_catch_up_keeps_the_terms_of_the_last_run() {
    let Rig { mut walback, db, cluster } = Rig::new(ITEMS);
    let copy = walback.restored(&cluster, "copy");
    let first = db.commit("update item set n = n + 100");
    db.psql("update item set n = n + 1");
    let stop = db.psql("select pg_current_wal_insert_lsn() - 1");
    let second = db.commit("delete from item where id = 3");
    let except = format!("xid={first},{second}");
    walback.redo(&copy, &["--except", &except, "--delta", "item.n", "--ddl", "off", "--stop-at", &stop]).exits(0);
    db.psql("update item set n = n + 1; alter table item drop name");
    walback.run(&["redo", "--target", &copy.url]).exits(0).says(&["--delta item.n, --ddl off"]);

    // The source is fenced off, as it often is after an accident.
    Db::at(&cluster, "postgres").psql("alter database live allow_connections false");
    walback.kill();
    walback.launch();
    walback.redo(&copy, &[]).exits(4).says(&["may have later work"]);
    assert_eq!(copy.rows("item"), "(1,a,2) (2,b,2) (3,c,1)");
}
