//! `init`, `serve` and `uninstall`: every mistake gets its cause and remedy, and leaves nothing half installed.

use crate::support::{Db, Rig, Walback, server};

const SHOP: &str =
    "create table item (id int primary key, v text); create table other (n int); insert into item values (1, 'a')";

#[track_caller]
fn assert_fails_cleanly(db: &Db, walback: &Walback, words: &[&str]) {
    let state = || (db.schema_dump(), db.psql("select slot_name from pg_replication_slots"));
    let before = state();
    walback.run(&["init"]).exits(1).says(words).says(&["hint: "]);
    assert_eq!(state(), before);
    assert!(!walback.data().join("identity.json").exists());
}

#[test]
fn wal_level_must_be_logical() {
    let cluster = server("wal_level = replica");
    let db = Db::create(&cluster, "live", SHOP);
    assert_fails_cleanly(
        &db,
        &Walback::new(&db.url),
        &["wal_level is replica", "ALTER SYSTEM SET wal_level = logical", "restart"],
    );
}

#[test]
fn a_missing_right_a_missing_slot_and_a_missing_database_are_named() {
    let cluster = server("max_replication_slots = 1");
    let db = Db::create(&cluster, "live", SHOP);
    assert_fails_cleanly(
        &db,
        &Walback::new(&db.url.replace("postgres@", "app@")),
        &["app may not replicate", "REPLICATION"],
    );
    assert_fails_cleanly(&db, &Walback::new(&cluster.url("lvie")), &["\"lvie\" does not exist"]);
    db.psql("select pg_create_physical_replication_slot('standby_1')");
    assert_fails_cleanly(
        &db,
        &Walback::new(&db.url),
        &["no free replication slot", "standby_1", "max_replication_slots"],
    );
}

#[test]
fn an_open_writer_stops_init_and_is_named() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", SHOP);
    let mut writer = db.hold("update item set v = 'b'");
    let process: i32 = writer.query_one("select pg_backend_pid()", &[]).unwrap().get(0);
    let walback = Walback::new(&db.url);
    assert_fails_cleanly(&db, &walback, &[&format!("process {process}"), "public.item", "run `walback init` again"]);
    writer.batch_execute("commit").unwrap();
    walback.run(&["init"]).exits(0);
}

#[test]
fn a_locked_table_is_left_untouched_until_init_is_repeated() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", SHOP);
    let mut reader = db.hold("select * from item");
    let process: i32 = reader.query_one("select pg_backend_pid()", &[]).unwrap().get(0);
    let mut walback = Walback::new(&db.url);
    let report =
        walback.run(&["init", "--json"]).exits(4).says(&[&format!("locked by process {process}"), "again"]).json();
    assert_eq!(
        (&report["protected"][0], &report["unprotected"][0]["table"]),
        (&"public.other".into(), &"public.item".into())
    );
    assert_eq!(db.psql("select relreplident from pg_class where relname = 'item'"), "d");

    walback.start();
    let unseen = db.commit("update item set v = 'b'; insert into item values (2, 'c')");
    walback.undo(&["--xid", &unseen]).exits(3).says(&["public.item, which is not protected"]);
    reader.batch_execute("commit").unwrap();
    walback.run(&["init"]).exits(0);
    walback.undo(&["--xid", &db.commit("delete from item")]).exits(0);
    assert_eq!(db.rows("item"), "(1,b) (2,c)");
}

#[test]
fn a_data_directory_serves_one_process_and_one_database() {
    let mut rig = Rig::new(SHOP);
    rig.walback.run(&["serve"]).exits(1).says(&["is in use", "stop that process"]);
    rig.walback.kill();
    let other = Db::create(&rig.cluster, "other", SHOP);
    let before = other.schema_dump();
    for command in ["init", "serve"] {
        rig.walback.run(&[command, "--source", &other.url]).exits(1).says(&[
            "belongs to another database",
            "live",
            "--data-dir",
        ]);
    }
    assert_eq!(other.schema_dump(), before);
    Walback::new(&other.url).run(&["serve"]).exits(1).says(&["holds no journal", "walback init"]);
}

#[test]
fn a_dry_run_and_a_mistyped_name_install_nothing() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", SHOP);
    let (walback, before) = (Walback::new(&db.url), db.schema_dump());
    assert_eq!(walback.run(&["init", "--dry-run", "--json"]).exits(0).json()["protected"].as_array().unwrap().len(), 2);
    walback.run(&["init", "--exclude-table", "itme"]).exits(2).says(&["no table itme", "did you mean item?"]);
    walback.run(&["init", "--schema", "pubic"]).exits(2).says(&["did you mean public?"]);
    walback.run(&["init", "--slot", "Not; Valid"]).exits(2);
    assert_eq!((db.schema_dump(), db.psql("select count(*) from pg_replication_slots")), (before, "0".into()));
}

#[test]
fn protection_starts_at_init_even_if_serve_starts_after_the_damage() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", SHOP);
    let mut walback = Walback::new(&db.url);
    walback.run(&["init"]).exits(0);
    let bad = db.commit("delete from item");
    walback.run(&["init"]).exits(0);
    walback.start();
    walback.undo(&["--since", "1h ago"]).exits(3).says(&["starts before protection did"]);
    walback.run(&["undo", "--xid", &bad]).exits(0);
    let start = walback.get("/v1/status")["recoverable_since"].as_str().unwrap().to_owned();
    assert_eq!(walback.undo(&["--since", &start]).exits(0).json()["warnings"], serde_json::json!([]));
    assert_eq!(db.rows("item"), "(1,a)");
}

#[test]
fn a_new_data_directory_starts_over_with_the_same_slot() {
    let mut rig = Rig::new(SHOP);
    let earlier = rig.db.commit("update item set v = 'b'");
    rig.walback.kill();
    rig.db.wait_until("select not active from pg_replication_slots");
    let walback = Walback::protect(&rig.db);
    walback.undo(&["--xid", &earlier]).exits(3).says(&["older than the journal"]);
    walback.undo(&["--xid", &rig.db.commit("delete from item")]).exits(0);
    assert_eq!(rig.db.rows("item"), "(1,b)");
}

#[test]
fn an_excluded_table_stays_out_of_the_journal_and_can_be_unlogged() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(SHOP);
    walback.run(&["init", "--exclude-table", "other"]).exits(0);
    db.psql(
        "insert into other values (1); truncate other; alter table other set unlogged; alter table other set logged",
    );
    walback.run(&["init"]).exits(0).says(&["Excluded: public.other"]);
    assert_eq!(walback.get("/v1/transactions?op=insert,truncate")["items"], serde_json::json!([]));
    walback.run(&["init", "--include-table", "other"]).exits(0);
    assert_eq!(walback.get("/v1/status")["protected_tables"], 2);
}

#[test]
fn uninstall_puts_the_source_back_as_it_was() {
    let cluster = server("");
    let db = Db::create(
        &cluster,
        "live",
        "create table plain (id int primary key);
         create table whole (n int); alter table whole replica identity full;
         create table none (n int); alter table none replica identity nothing;
         create table indexed (n int not null unique); alter table indexed replica identity using index indexed_n_key",
    );
    let later =
        "create table late (n int); create table late_whole (n int); alter table late_whole replica identity full";
    db.psql(later);
    let before = db.schema_dump();
    db.psql("drop table late, late_whole");
    let mut walback = Walback::protect(&db);
    db.psql(later);
    let dump = db.tool("pg_dump").arg(&db.url).output().unwrap();
    let copy = Db::create(&cluster, "copy", &String::from_utf8(dump.stdout).unwrap());
    Walback::new(&copy.url).run(&["uninstall", "--yes"]).exits(0);
    assert_eq!(copy.schema_dump(), before);
    walback.run(&["uninstall", "--yes"]).exits(1).says(&["in use", "stop `walback serve`"]);
    walback.kill();
    db.wait_until("select not active from pg_replication_slots");
    walback.run(&["uninstall", "--yes"]).exits(0);
    assert_eq!((db.schema_dump(), db.psql("select count(*) from pg_replication_slots")), (before, "0".into()));
    walback.run(&["uninstall", "--yes"]).exits(0).says(&["not installed"]);
}
