//! Copies taken under load, and rolled forward through crashes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::sys::signal::Signal;

use super::{BALANCED, ITEMS, await_traffic, base_backup, pgbench, stop_traffic};
use crate::support::{Cluster, Db, OnDrop, Ran, Rig, Walback, assert_same, server};

fn under_pgbench() -> Rig {
    let cluster = server("");
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init();
    Rig { walback: Walback::protect(&db), db, cluster }
}

/// Holds the redo at a row that it must write, and kills `serve` there, and then the target.
fn roll_forward_through_crashes(rig: &mut Rig, target: &mut Cluster, copy: &Db, traffic: crate::support::Process) {
    for gate in ["gate_1", "gate_2"] {
        await_traffic(&rig.db, 200);
        rig.db.psql(&format!("create table {gate} (n int); comment on table {gate} is 'made'"));
    }
    await_traffic(&rig.db, 100);
    rig.walback.redo(copy, &[]).exits(0);
    for gate in ["gate_1", "gate_2"] {
        await_traffic(&rig.db, 200);
        rig.db.psql(&format!("comment on table pgbench_tellers is '{gate}'; insert into {gate} values (1)"));
    }
    await_traffic(&rig.db, 100);
    stop_traffic(&rig.db, traffic);

    let reading = AtomicBool::new(true);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while reading.load(Relaxed) {
                assert_ne!(copy.try_psql(BALANCED), Ok("f".into()), "a reader saw half a transaction");
            }
        });
        let _stop = OnDrop(|| reading.store(false, Relaxed));
        let waits_at = |gate: &str| {
            copy.wait_until(&format!(
                "select count(*) > 0 from pg_locks where relation = '{gate}'::regclass and not granted"
            ))
        };
        let gates = ["gate_1", "gate_2"].map(|gate| copy.hold(&format!("lock table {gate} in share mode")));
        let job = rig.walback.redo(copy, &["--detach"]).exits(0).json()["id"].as_str().unwrap().to_owned();
        waits_at("gate_1");
        rig.walback.kill();
        let [first, _second] = gates;
        drop(first);
        rig.walback.start();
        waits_at("gate_2");
        target.stop(Signal::SIGQUIT);
        target.start().unwrap();
        rig.walback.await_job(&job).exits(0);
    });
    assert_same(&copy.everything(), &rig.db.everything());
    assert_eq!(rig.walback.redo(copy, &[]).exits(0).json()["rows"], 0);
    assert_eq!(
        copy.psql(
            "select (select count(*) from pg_event_trigger), count(*) from pg_publication where pubname ~ 'walback'"
        ),
        "0|0"
    );
}

#[test]
fn a_point_taken_under_pgbench_rolls_forward_through_crashes() {
    let (mut rig, mut target) = (under_pgbench(), server(""));
    let traffic = pgbench(&rig.db, "300");
    await_traffic(&rig.db, 50);
    let copy = rig.walback.restored(&target, "copy");
    roll_forward_through_crashes(&mut rig, &mut target, &copy, traffic);
}

#[test]
fn and_so_does_a_promoted_base_backup() {
    let mut rig = under_pgbench();
    let traffic = pgbench(&rig.db, "300");
    await_traffic(&rig.db, 50);
    let mut target = base_backup(&rig.cluster, "");
    target.start().unwrap();
    let copy = Db::at(&target, "live");
    rig.walback.redo(&copy, &[]).exits(3).says(&["still in recovery"]);
    copy.psql("select pg_promote()");
    roll_forward_through_crashes(&mut rig, &mut target, &copy, traffic);
}

#[test]
fn a_subscriber_to_all_of_the_targets_tables_ends_up_equal_to_it() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    let (copy, downstream) = (walback.restored(&cluster, "copy"), server(""));
    copy.psql("create publication everything for all tables");
    let subscribe =
        format!("{ITEMS}; truncate item; create subscription s connection '{}' publication everything", copy.url);
    let subscriber = Db::create(&downstream, "subscriber", &subscribe);
    subscriber.wait_until("select bool_and(srsubstate = 'r') from pg_subscription_rel");
    let bad = db.commit("update item set name = null");
    db.psql("update item set n = id; delete from item where id = 2; insert into item (name) values ('d')");
    walback.redo(&copy, &["--except", &format!("xid={bad}")]).exits(0);
    db.psql("insert into item (name) values ('e')");
    walback.redo(&copy, &[]).exits(0);
    subscriber.wait_until("select count(*) = 4 from item");
    assert_eq!([&copy, &subscriber].map(|db| db.rows("item")), ["(1,a,1) (3,c,3) (4,d,0) (5,e,0)"; 2]);
}

#[test]
fn a_transaction_that_is_open_at_the_point_is_applied_once() {
    let Rig { walback, db, cluster } = Rig::new("create table log (n int)");
    let mut open = db.hold("insert into log values (1)");
    db.psql("insert into log values (2)");
    let copy = walback.restored(&cluster, "copy");
    open.batch_execute("commit").unwrap();
    walback.redo(&copy, &[]).exits(0);
    assert_eq!(copy.rows("log"), "(1) (2)");
}

#[test]
fn points_are_listed_dropped_and_restored_only_into_nothing() {
    let Rig { walback, db, cluster } = Rig::new(&format!("{ITEMS}; create publication theirs for table item"));
    let copy = walback.restored(&cluster, "copy");
    assert_same(&copy.everything(), &db.everything());
    assert_eq!(
        copy.psql("select string_agg(pubname, ' '), (select count(*) from pg_event_trigger) from pg_publication"),
        "theirs|0"
    );
    walback.run(&["point", "restore", "copy", "--target", &copy.url]).exits(3).says(&["not empty"]);
    walback.run(&["point", "restore", "copy", "--target", &db.url]).exits(3).says(&["the source itself"]);
    walback.run(&["point", "create", "copy"]).exits(3).says(&["already"]);
    walback.run(&["point", "create", "../up"]).exits(2);
    walback.run(&["point", "list"]).exits(0).says(&["copy", "saved"]);
    walback.run(&["point", "drop", "cpy"]).exits(1).says(&["did you mean copy?"]);
    walback.run(&["point", "drop", "copy"]).exits(0);
    assert_eq!(std::fs::read_dir(walback.data().join("points")).unwrap().count(), 0);
    // The copy can take the source's place, and be protected in its turn.
    Walback::new(&copy.url).run(&["init"]).exits(0);
}

#[test]
fn the_snapshot_is_lent_to_the_operators_own_backup() {
    let Rig { walback, db, cluster } = Rig::new(ITEMS);
    let (copy, file) = (Db::create(&cluster, "copy", ""), walback.dir.path().join("dump").display().to_string());
    walback.run(&["point", "create", "own", "--run", "exit 7"]).exits(1).says(&["no point"]);
    let bin = cluster.bin.display();
    let backup = format!(
        "{bin}/psql -qc 'update item set n = n + 1' {0} && {bin}/pg_dump --snapshot \"$WALBACK_SNAPSHOT\" -f {file} {0}",
        db.url
    );
    walback.run(&["point", "create", "own", "--run", &backup]).exits(0);
    walback.run(&["point", "restore", "own", "--target", &copy.url]).exits(3).says(&["--start-at own"]);
    Ran::of(copy.tool("psql").args(["-Xqf", &file, &copy.url])).exits(0);
    walback.redo(&copy, &[]).exits(3).says(&["start_unknown", "--start-at"]);
    for _ in 0..2 {
        walback.redo(&copy, &["--start-at", "own", "--delta", "item.n"]).exits(0);
    }
    assert_eq!(copy.rows("item"), "(1,a,1) (2,b,1) (3,c,1)");
    let truncating = format!("{bin}/psql -qc 'truncate item' {}", db.url);
    walback.run(&["point", "create", "torn", "--run", &truncating]).exits(3).says(&["TRUNCATE public.item"]);
}

#[test]
fn a_backup_is_recovered_to_an_external_point() {
    let Rig { walback, db, cluster } = Rig::new("create table log (n int)");
    let mut target = base_backup(&cluster, "");
    db.psql("insert into log values (1)");
    let point = walback.run(&["point", "create", "mark", "--external", "--json"]).exits(0).json();
    let bad = db.commit("insert into log values (2)");
    db.psql("insert into log values (3)");
    let recovery = format!(
        "primary_conninfo = '{}'\nrecovery_target_name = '{}'\nrecovery_target_action = promote\n",
        db.url,
        point["restore_point"].as_str().unwrap()
    );
    std::fs::write(target.data().join("postgresql.auto.conf"), recovery).unwrap();
    target.start().unwrap();
    let copy = Db::at(&target, "live");
    copy.wait_until("not pg_is_in_recovery()");
    assert_eq!(copy.psql("select pg_last_wal_replay_lsn()"), point["lsn"]);
    walback.redo(&copy, &["--except", &format!("xid={bad}"), "--start-at", "mark"]).exits(0);
    assert_eq!(copy.rows("log"), "(1) (3)");
}

#[test]
fn a_point_is_restored_under_the_search_path_unless_that_hides_a_built_in_function() {
    let Rig { walback, db, cluster } = Rig::new(
        "create function half(n int) returns int language sql immutable as 'select n / 2';
         create function quarter(n int) returns int language sql immutable as 'select half(half(n))';
         create table t (id int primary key); create index on t (quarter(id)); insert into t values (8)",
    );
    assert_same(&walback.restored(&cluster, "copy").everything(), &db.everything());

    db.psql("create function cardinality(int[]) returns int language sql as 'select 0'");
    walback.run(&["point", "create", "hiding"]).exits(0);
    let other = Db::create(&cluster, "other", "");
    walback.run(&["point", "restore", "hiding", "--target", &other.url]).exits(1).says(&["half"]);
}
