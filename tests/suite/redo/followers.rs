//! Followers.

use nix::sys::signal::Signal;

use super::{BALANCED, ITEMS, await_traffic, pgbench, stop_traffic};
use crate::support::{Db, Ran, Rig, Walback, assert_same, server, wait_for};

#[track_caller]
fn follow(walback: &Walback, words: &[&str]) -> Ran {
    walback.run(&[&["follow"], words].concat())
}

fn await_follower(walback: &Walback) {
    assert_eq!(walback.http("POST", "/v1/sync", "").0, 200);
    wait_for("the follower to catch up", || (walback.get("/v1/followers/f")["lag_changes"] == 0).then_some(()));
}

#[test]
fn a_delayed_follower_is_never_early_and_is_spared_a_drop() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", ITEMS);
    db.pgbench_init();
    let (walback, copy) = (Walback::protect(&db), Db::create(&cluster, "copy", ""));
    let traffic = pgbench(&db, "100");
    follow(&walback, &["add", "f", "--target", &copy.url, "--delay", "5s", "--load"]).exits(0);
    let loaded = copy.psql("select coalesce(max(mtime), '-infinity') from pgbench_history");
    follow(&walback, &["pause", "f"]).exits(0).says(&["paused"]);
    let bad = db.commit("drop table item");
    follow(&walback, &["skip", "f", "--xid", &bad]).exits(0).says(&["Leaves out 1 transaction"]);
    follow(&walback, &["resume", "f"]).exits(0);
    let dropped = db.psql("select localtimestamp");
    // A transaction's `mtime` is when it began, so it is no later than its commit.
    let newest = format!(
        "select coalesce(max(mtime) filter (where mtime > '{loaded}') <= clock_timestamp()::timestamp - interval '5s', true),
                coalesce(max(mtime) > '{dropped}'::timestamp + interval '2s', false) from pgbench_history"
    );
    wait_for("the follower to get past the drop", || {
        let seen = copy.psql(&format!("{BALANCED}; {newest}"));
        assert!(seen.starts_with("t\nt|"), "half a transaction, or one too early: {seen}");
        seen.ends_with("|t").then_some(())
    });
    assert_eq!(copy.rows("item"), "(1,a,0) (2,b,0) (3,c,0)");

    walback.undo(&["--xid", &bad]).exits(0);
    db.psql("update item set n = 1");
    await_traffic(&db, 10);
    stop_traffic(&db, traffic);
    follow(&walback, &["apply-up-to", "f", "now"]).exits(0).says(&["paused"]);
    assert_same(&copy.everything(), &db.everything());
}

#[test]
fn work_that_was_skipped_and_then_undone_is_not_repaired_twice() {
    let Rig { walback, db, cluster } = Rig::new(&format!("{ITEMS}; create table log as select 1 as n"));
    let copy = walback.restored(&cluster, "copy");
    follow(&walback, &["add", "f", "--target", &copy.url, "--delay", "1h", "--delta", "item.n"]).exits(0);
    let skipped = db.commit("update item set n = n + 77; delete from log");
    let applied = db.commit("update item set name = name || '!'");
    db.psql("update item set n = n + 1");
    follow(&walback, &["skip", "f", "--xid", &skipped]).exits(0);
    follow(&walback, &["apply-up-to", "f", "now"]).exits(0);
    follow(&walback, &["skip", "f", "--xid", &applied]).exits(3).says(&["undo that work on the source"]);
    walback.undo(&["--xid", &skipped, "--delta", "item.n", "--batch-rows", "1"]).exits(0);
    walback.undo(&["--xid", &applied]).exits(0);
    follow(&walback, &["apply-up-to", "f", "now"]).exits(0);
    assert_eq!([copy.rows("item"), copy.rows("log")], ["(1,a,1) (2,b,1) (3,c,1)", "(1)"]);
}

#[test]
fn it_survives_restarts_and_is_brought_up_to_date_when_the_source_is_gone() {
    let (Rig { mut walback, db, mut cluster }, mut target) = (Rig::new(ITEMS), server(""));
    let copy = walback.restored(&target, "copy");
    follow(&walback, &["add", "f", "--target", &copy.url]).exits(0);
    follow(&walback, &["add", "g", "--target", &copy.url]).exits(3);
    walback.redo(&copy, &[]).exits(3).says(&["pause the follower"]);
    walback.kill();
    target.stop(Signal::SIGQUIT);
    db.psql("insert into item (name) values ('d')");
    walback.start();
    wait_for("the stall to show", || {
        follow(&walback, &["list"]).stdout.contains("the target cannot be reached").then_some(())
    });
    target.start().unwrap();
    await_follower(&walback);

    follow(&walback, &["pause", "f"]).exits(0);
    db.psql("create table late (id serial, owner text); alter table late owner to app; insert into late (owner) values ('x')");
    let last = db.everything();
    // The slot moves on although the follower does not.
    db.wait_until(&format!("select confirmed_flush_lsn >= '{}' from pg_replication_slots", db.lsn()));
    assert!(walback.get("/v1/followers/f")["lag_seconds"].as_f64() > Some(0.0));
    cluster.stop(Signal::SIGQUIT);
    walback.kill();
    walback.launch();
    follow(&walback, &["show", "f"]).exits(0).says(&["paused"]);
    follow(&walback, &["apply-up-to", "f", "now"]).exits(4).says(&["may have later work"]);
    assert_same(&copy.everything(), &last);
    assert_eq!(copy.psql("select nextval('item_id_seq') > 4, nextval('late_id_seq') > 1"), "t|t");
    follow(&walback, &["remove", "f"]).exits(0);
    walback.redo(&copy, &[]).exits(4).says(&["may have later work"]);
}

#[test]
fn patterns_take_in_all_tables_of_some_schemas_or_only_new_ones() {
    let Rig { walback, db, cluster } =
        Rig::new("create schema tenant_a; create table tenant_a.old as select 1 as n; create table outside (n int)");
    let [all, new] = ["all_tables", "new_tables"].map(|name| Db::create(&cluster, name, ""));
    follow(&walback, &["add", "f", "--target", &all.url, "--schema", "tenant"])
        .exits(2)
        .says(&["did you mean tenant_a?"]);
    follow(&walback, &["add", "f", "--target", &all.url, "--schema", "tenant_*"]).exits(3).says(&["--start-at"]);
    follow(&walback, &["add", "f", "--target", &all.url, "--schema", "tenant_*", "--load"]).exits(0);
    follow(&walback, &["add", "g", "--target", &new.url, "--schema", "tenant_*", "--only-new"]).exits(0);
    db.psql(
        "insert into tenant_a.old values (2); insert into outside values (1); alter table tenant_a.old add m int;
         create table tenant_a.fresh as select 3 as n; create schema tenant_b create table fresh (id serial primary key);
         insert into tenant_b.fresh default values; create table beyond (n int); truncate outside",
    );
    for name in ["f", "g"] {
        follow(&walback, &["apply-up-to", name, "now"]).exits(0);
    }
    let tables = "select string_agg(schemaname || '.' || tablename, ' ' order by 1, schemaname, tablename) from pg_tables where schemaname !~ '^(pg_|info)'";
    assert_eq!(
        [all.psql(tables), all.rows("tenant_a.old")],
        ["tenant_a.fresh tenant_a.old tenant_b.fresh", "(1,) (2,)"]
    );
    assert_eq!(
        [new.psql(tables), new.rows("tenant_a.fresh"), new.rows("tenant_b.fresh")],
        ["tenant_a.fresh tenant_b.fresh", "(3)", "(1)"]
    );
}

#[test]
fn its_set_aside_changes_are_retried_while_it_runs() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    let copy = walback.restored(&cluster, "copy");
    copy.psql("alter table item add constraint small check (n < 10)");
    follow(&walback, &["add", "f", "--target", &copy.url]).exits(0);
    db.psql("update item set n = id * 4");
    await_follower(&walback);
    follow(&walback, &["show", "f"]).says(&["SET ASIDE", "small"]);
    copy.psql("alter table item drop constraint small");
    walback.run(&["set-aside", "retry", "--target", "f"]).exits(0);
    db.psql("update item set name = upper(name)");
    await_follower(&walback);
    assert_eq!(copy.rows("item"), "(1,A,4) (2,B,8) (3,C,12)");
}

#[test]
fn a_schema_is_loaded_beside_the_types_that_it_uses() {
    let kind = "create type state as enum ('open')";
    let Rig { walback, db, cluster } =
        Rig::new(&format!("{kind}; create schema t1; create table t1.task as select 'open'::state"));
    let copy = Db::create(&cluster, "copy", "");
    let add = ["add", "f", "--target", &copy.url, "--load", "--schema", "t1"];
    follow(&walback, &add).exits(1).says(&["public.state", "whatever they use of others"]);
    copy.psql(kind);
    follow(&walback, &add).exits(0);
    db.psql("insert into t1.task values ('open')");
    await_follower(&walback);
    assert_eq!(copy.rows("t1.task"), "(open) (open)");
}

#[test]
fn a_follower_goes_on_if_its_file_cannot_be_changed() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    let copy = Db::create(&cluster, "copy", "");
    walback.run(&["follow", "add", "spare", "--target", &copy.url, "--load"]).exits(0);
    // Not even root can replace or unlink a directory.
    let file = walback.data().join("followers/spare.json");
    std::fs::remove_file(&file).and_then(|()| std::fs::create_dir(&file)).unwrap();
    for action in ["pause", "remove"] {
        let failed = walback.run(&["follow", action, "spare"]).exits(1);
        db.psql(&format!("insert into item (name) values ('{action}')"));
        copy.wait_until(&format!("select true from item where name = '{action}'"));
        failed.says(&["followers/spare.json"]);
    }
}
