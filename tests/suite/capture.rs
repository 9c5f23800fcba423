//! The journal is equal to the source, or has a named gap.

use std::collections::BTreeMap;
use std::process::Stdio;

use nix::sys::signal::Signal;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::json;

use crate::support::{Db, Process, Rig, Walback, big_table, server, wait_for};

const TABLE: &str = "create table t (id int primary key, v text); insert into t values (1, 'a')";

#[test]
fn kill_9_under_pgbench_loses_and_repeats_nothing() {
    let cluster = server("");
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init();
    let mut walback = Walback::protect(&db);
    let traffic = Process(
        db.tool("pgbench").args(["-n", "-c2", "-R500", "-T600", &db.url]).stdout(Stdio::null()).spawn().unwrap(),
    );
    let mut random = StdRng::seed_from_u64(9);
    for round in 0..25 {
        // Kills land in start-up, in the backlog, in the live stream and inside a transaction of several blocks.
        if round % 6 == 0 {
            db.psql(&format!("update pgbench_accounts set filler = '{round}' where aid <= 15000"));
        }
        std::thread::sleep(std::time::Duration::from_millis(random.random_range(0..400)));
        walback.kill();
        walback.launch();
    }
    drop(traffic);
    db.wait_until("select count(*) = 0 from pg_stat_activity where application_name = 'pgbench'");

    let text = |value: &serde_json::Value| value.as_str().unwrap().trim().to_owned();
    let history = walback.all("/v1/changes?table=pgbench_history&limit=1000");
    let mut journaled: Vec<_> =
        history.iter().map(|c| [&c["xid"], &c["after"]["aid"], &c["after"]["delta"]].map(text).join("|")).collect();
    let mut real: Vec<_> = db.psql("select xmin, aid, delta from pgbench_history").lines().map(str::to_owned).collect();
    journaled.sort();
    real.sort();
    assert!(real.len() > 200);
    assert_eq!(journaled, real);

    // Each image must follow on from the one before, and the last must be the live row.
    let mut accounts = BTreeMap::new();
    for change in walback.all("/v1/changes?table=pgbench_accounts&limit=1000") {
        let state = |image: &str| ["abalance", "filler"].map(|column| text(&change[image][column])).join("|");
        let previous = accounts.insert(text(&change["after"]["aid"]).parse::<u32>().unwrap(), state("after"));
        assert_eq!(previous.unwrap_or_else(|| "0|".into()), state("before"));
    }
    let journaled: Vec<_> =
        accounts.iter().filter(|(_, state)| *state != "0|").map(|(aid, state)| format!("{aid}|{state}")).collect();
    let real = db.psql(
        "select aid, abalance, trim(filler) from pgbench_accounts where abalance <> 0 or filler <> '' order by aid",
    );
    assert_eq!(journaled.join("\n"), real);
    assert_eq!(walback.get("/v1/status")["gaps"], json!([]));
}

#[test]
fn it_reconnects_after_a_cut_a_restart_and_a_crash_and_answers_meanwhile() {
    let mut rig = Rig::new(TABLE);
    let mut xids = vec![rig.db.commit("insert into t values (2, 'b')")];
    rig.db.psql("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'walback'");
    for (n, signal) in [(3, Signal::SIGINT), (4, Signal::SIGQUIT)] {
        xids.push(rig.db.commit(&format!("insert into t values ({n}, 'c')")));
        assert_eq!(rig.walback.http("POST", "/v1/sync", "").0, 200);
        // A fast shutdown waits for the slot's reader, so this returns only if we let it.
        rig.cluster.stop(signal);
        rig.walback.run(&["log"]).exits(0).says(&[
            xids.last().unwrap(),
            "cannot be reached",
            "the journal goes up to LSN",
        ]);
        rig.walback.undo(&["--xid", &xids[0]]).exits(1).says(&["source_unreachable"]);
        rig.walback.run(&["status"]).says(&["reconnecting", "NOT up to date"]);
        rig.cluster.start().unwrap();
    }
    assert_eq!(
        rig.walback
            .all("/v1/transactions?order=oldest")
            .iter()
            .map(|txn| txn["xid"].as_str().unwrap())
            .collect::<Vec<_>>(),
        xids
    );
    rig.walback.undo(&["--from-xid", &xids[0]]).exits(0);
    assert_eq!(rig.db.rows("t"), "(1,a)");
}

#[test]
fn a_read_sees_an_asynchronous_commit() {
    let Rig { walback, db, cluster: _cluster } =
        Rig::new(&format!("{TABLE}; alter system set wal_writer_delay = '10s'; select pg_reload_conf()"));
    let xid = db.commit("set synchronous_commit = off; delete from t");
    assert_eq!(walback.get("/v1/transactions")["items"][0]["xid"], xid);
}

#[test]
fn a_quiet_database_releases_its_neighbours_wal_without_a_false_gap() {
    let mut rig = Rig::new(TABLE);
    let lsn = Db::create(&rig.cluster, "busy", "create table big as select generate_series(1, 100000)")
        .psql("select pg_current_wal_lsn()");
    rig.db.wait_until(&format!("select confirmed_flush_lsn >= '{lsn}' from pg_replication_slots"));
    rig.walback.kill();
    rig.walback.start();
    assert_eq!(rig.walback.get("/v1/status")["gaps"], json!([]));
}

/// Loses some history in the given way, with `serve` stopped, and checks what can be undone afterwards.
fn assert_gap(lose: &str, halted_by: Option<&str>) {
    let mut rig = Rig::new(TABLE);
    let early = rig.db.commit("update t set v = 'bad'");
    rig.walback.get("/v1/status");
    rig.walback.kill();
    rig.db.wait_until("select not active from pg_replication_slots");
    rig.db.psql(&format!("{lose}; update t set v = 'hidden'; update t set v = 'bad'"));
    rig.walback.launch();
    if let Some(cause) = halted_by {
        wait_for("the halt", || (rig.walback.get("/v1/status")["state"] == "halted").then_some(()));
        rig.walback.run(&["status"]).says(&[cause, "walback init"]);
        assert_eq!(rig.walback.http("GET", "/readyz", "").0, 503);
        rig.walback.undo(&["--xid", &early]).exits(1).says(&[cause]);
        rig.walback.run(&["init"]).exits(0);
    }
    wait_for("the gap", || rig.walback.get("/v1/status")["gaps"].get(0).cloned());
    rig.walback.undo(&["--xid", &early]).exits(3).says(&["has a gap"]);
    rig.walback.kill();
    rig.walback.start();
    rig.walback.undo(&["--table", "t", "--from-xid", &early]).exits(3).says(&["has a gap"]);
    rig.walback.undo(&["--xid", &rig.db.commit("delete from t")]).exits(0);
    assert_eq!(rig.db.rows("t"), "(1,bad)");
}

#[test]
fn a_dropped_slot_is_a_gap() {
    assert_gap("select pg_drop_replication_slot('walback_live')", Some("walback_live is gone"));
}

#[test]
fn a_slot_made_anew_is_a_gap() {
    assert_gap(
        "select pg_drop_replication_slot('walback_live'); select pg_create_logical_replication_slot('walback_live', 'pgoutput')",
        None,
    );
}

#[test]
fn an_invalidated_slot_is_a_gap() {
    let churn = "select pg_logical_emit_message(true, 'x', 'x'); select pg_switch_wal(); checkpoint;".repeat(4);
    assert_gap(
        &format!(
            "alter system set max_slot_wal_keep_size = 0; select pg_reload_conf(); {churn} alter system reset all; select pg_reload_conf()"
        ),
        Some("invalidated"),
    );
}

#[test]
fn a_dropped_publication_stops_undo_until_init_mends_it() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLE);
    let early = db.commit("update t set v = 'bad'");
    db.psql("drop publication walback_changes; update t set v = 'hidden'; update t set v = 'bad'");
    walback.run(&["status"]).says(&["missing or disabled"]);
    assert_ne!(walback.undo(&["--xid", &early]).code, 0);
    walback.run(&["init"]).exits(0);
    wait_for("capture", || (walback.get("/v1/status")["current"] == true).then_some(()));
    walback.undo(&["--xid", &early]).exits(3).says(&["\"gap\""]);
    walback.undo(&["--xid", &db.commit("delete from t")]).exits(0);
}

#[test]
fn a_change_made_with_the_triggers_off_is_caught_before_any_write() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(TABLE);
    let bad = db.commit("delete from t");
    db.psql("alter event trigger walback_ddl_command_end disable; alter table t add extra int default 7");
    walback.undo(&["--xid", &bad]).exits(3).says(&["no event trigger recorded, in public.t"]);
    walback.run(&["init"]).exits(0);
    walback.undo(&["--xid", &bad]).exits(3).says(&["public.t"]);
}

#[test]
fn undoing_a_million_row_update_stays_under_256_mib() {
    let Rig { walback, db, cluster: _cluster } = Rig::new(&big_table(1_000_000));
    let bad = db.commit("update big set b = 'gone'");
    db.psql("update big set a = -a where id % 1000 = 0");
    assert_eq!(walback.undo(&["--xid", &bad]).exits(0).json()["rows"], 1_000_000);
    assert_eq!(
        db.psql("select count(*) filter (where b = md5(id::text)), count(*) filter (where a < 0) from big"),
        "1000000|1000"
    );
    println!("peak: {} MiB", walback.peak_mib());
    assert!(walback.peak_mib() < 256);
}
