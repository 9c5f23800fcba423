//! Trouble in one table is that table's alone.

use serde_json::json;

use crate::support::{Db, Rig, Walback, assert_same, server, wait_for};

const ACCOUNT: &str = "create table account (id int primary key, balance int); insert into account values (1, 10);";

/// Values of this type can be stored and compared, and the server fails to print one that is not 0.
const UNPRINTABLE: &str = "create type odd;
    create function odd_in(cstring) returns odd language internal strict immutable as 'int4in';
    create function odd_out(odd) returns cstring language internal strict immutable as 'enum_out';
    create function odd_send(odd) returns bytea language internal strict immutable as 'int4send';
    create type odd (input = odd_in, output = odd_out, send = odd_send, like = int);";

#[test]
fn the_server_prints_nothing_of_an_excluded_table() {
    let Rig { walback, db, cluster } = Rig::with(
        &format!("{ACCOUNT} {UNPRINTABLE} create table cache (id int primary key, v odd)"),
        &[("WALBACK_EXCLUDE_TABLE", "cache")],
    );
    let bad = db.commit("update account set balance = 0; insert into cache values (1, '7'); update cache set id = 2");
    walback.undo(&["--xid", &bad]).exits(0);
    assert_eq!((db.rows("account"), &walback.get("/v1/status")["gaps"]), ("(1,10)".into(), &json!([])));
    let log = std::fs::read_to_string(cluster.dir.path().join("postgres.log")).unwrap();
    assert!(log.contains("starting logical decoding") && !log.contains("invalid internal value"), "{log}");
}

#[test]
fn beside_an_exclusion_every_other_row_arrives() {
    let Rig { walback, db, cluster } =
        Rig::with(&format!("{ACCOUNT} create table cache (n int)"), &[("WALBACK_EXCLUDE_TABLE", "cache")]);
    let copy = Db::create(&cluster, "copy", "");
    walback.run(&["point", "create", "base"]).exits(0);
    walback.run(&["point", "restore", "base", "--target", &copy.url]).exits(4).says(&["public.cache"]);
    db.psql(
        "insert into cache values (1); create table made as select * from account; select * into chosen from account;
         begin; create table filled (n int); insert into filled values (1); insert into cache values (2); commit;
         truncate made, cache; insert into made values (2, 20)",
    );
    walback.redo(&copy, &["--except", "table=cache"]).exits(0);
    assert_same(&copy.everything(), &db.everything());
}

#[test]
fn a_value_that_cannot_be_sent_is_a_gap_for_its_table_only() {
    let cluster = server("");
    let db =
        Db::create(&cluster, "live", &format!("{ACCOUNT} {UNPRINTABLE} create table file (id int primary key, v odd)"));
    let walback = Walback::protect_with(&db.url, &[("WALBACK_PLUGIN", "pgoutput")]);
    let copy = walback.restored(&cluster, "copy");
    let earlier = [db.commit("update account set balance = 11"), db.commit("insert into file values (1, null)")];
    let unsent = db.commit("update file set v = '7'");
    let later = db.commit("insert into account values (2, 20)");
    walback.undo(&["--xid", &later, "--xid", &earlier[0]]).exits(0);
    assert_eq!((db.rows("account"), &walback.get("/v1/status")["gaps"]), ("(1,10)".into(), &json!([])));
    for xid in [&earlier[1], &unsent] {
        walback.undo(&["--xid", xid]).exits(3).says(&["public.file", "could not be journaled"]);
    }
    assert_ne!(walback.redo(&copy, &[]).says(&["public.file"]).code, 0);
    walback.undo(&["--xid", &db.commit("insert into file values (2, null)")]).exits(0);
    assert_eq!(db.rows("(select id from file)"), "(1)");
}

#[test]
fn so_is_a_row_over_the_limit() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new(&format!("{ACCOUNT} create table file (id int primary key, body bytea)"));
    let bad = db.commit("update account set balance = 0; insert into file values (1, repeat('x', 105 << 20)::bytea)");
    walback.undo(&["--xid", &bad]).exits(3).says(&["public.file", "over 208 MiB"]);
    walback.undo(&["--xid", &bad, "--except", "table=file"]).exits(0);
    assert_eq!((db.rows("account"), &walback.get("/v1/status")["gaps"]), ("(1,10)".into(), &json!([])));
    walback.undo(&["--xid", &db.commit("drop table file")]).exits(3).says(&["public.file"]);
    assert!(walback.peak_mib() < 256);
}

#[test]
fn a_rename_into_an_exclusion_hides_no_write_and_its_undo_brings_protection_back() {
    let Rig { walback, db, cluster: _cluster } = Rig::with(
        &format!(
            "{ACCOUNT} create table other as table account; create table tree (n int) partition by list (n);
             create table tree_new partition of tree for values in (1); create table tree_old partition of tree default"
        ),
        &[("WALBACK_EXCLUDE_TABLE", "*_old")],
    );
    let through = db.commit(
        "alter table other rename to other_old; update other_old set id = 7; alter table other_old rename to other",
    );
    walback.undo(&["--xid", &through]).exits(3).says(&["public.other", "exclusion"]);
    walback.run(&["doctor"]).says(&["a change to public.other is not in the journal"]);

    walback.undo(&["--xid", &db.commit("alter table account rename to account_old")]).exits(0);
    let is_protected = |table: &serde_json::Value| table["table"] == "public.account";
    wait_for("protection", || {
        walback.get("/v1/status")["tables"].as_array().unwrap().iter().any(is_protected).then_some(())
    });
    walback.undo(&["--xid", &db.commit("update account set balance = 0")]).exits(0);
    assert_eq!(db.rows("account"), "(1,10)");

    let inserted = db.commit("insert into tree values (1)");
    walback.undo(&["--xid", &inserted]).exits(3).says(&["moved", "--except table=public.tree_old"]);
    walback.undo(&["--xid", &inserted, "--except", "table=public.tree_old"]).exits(0);
    db.psql("insert into tree values (2)");
    for (moved, row) in [("update tree set n = 1", "(1)"), ("update tree set n = 2", "(2)")] {
        walback.undo(&["--xid", &db.commit(moved)]).exits(3).says(&["moved", "public.tree_old"]);
        assert_eq!(db.rows("tree"), row);
    }
}
