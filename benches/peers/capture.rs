//! How fast a backlog gets into the journal, and how soon a commit does.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use chrono::{DateTime, Utc};

use crate::measure::*;
use crate::support::{Db, OnDrop, Ran, Walback, big_table};

pub fn drain() {
    let cluster = durable_server();
    let db = Db::create(&cluster, "live", &big_table(rows()));
    db.pgbench_init();
    let mut walback = Walback::protect(&db);
    let empty = drained(&walback);
    walback.stop();
    // Each round starts from a copy of the slot and of the data directory.
    let (slot, saved) = (db.psql("select slot_name from pg_replication_slots"), walback.dir.path().join("saved"));
    let rewind = |from: &str, to: &str| {
        db.wait_until("select not bool_or(active) from pg_replication_slots");
        db.psql(&format!(
            "select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = '{to}';
             select pg_copy_logical_replication_slot('{from}', '{to}')"
        ));
    };
    rewind(&slot, "start");
    std::fs::rename(walback.data(), &saved).unwrap();
    backlog(&db);
    db.psql("update big set b = 'gone'");
    let (end, changes) = (db.psql("select pg_current_wal_lsn()"), 4 * TRANSACTIONS + rows());
    db.psql("vacuum; checkpoint");

    let (mut peer, mut own, mut bytes) = (Readings::default(), Readings::default(), 0);
    for _ in 0..rounds() {
        walback.kill();
        rewind("start", "peer");
        peer.time(|| _ = Ran::of(receiver(&db, "peer", "walback_inserts,walback_changes").args(["-E", &end])).exits(0));
        db.wait_until(&format!(
            "select confirmed_flush_lsn >= '{end}' from pg_replication_slots where slot_name = 'peer'"
        ));
        rewind("start", &slot);
        _ = std::fs::remove_dir_all(walback.data());
        Ran::of(Command::new("cp").arg("-a").arg(&saved).arg(walback.data())).exits(0);
        own.time(|| {
            walback.start();
            bytes = drained(&walback) - empty;
        });
        assert_eq!(journaled_changes(&walback), changes);
    }
    println!("A backlog of {TRANSACTIONS} pgbench transactions and an UPDATE of {} rows", rows());
    peer.print("pg_recvlogical to /dev/null", "s");
    own.print("walback serve, from its start until all is on disk", "s");
    at_most("ratio", own.median() / peer.median(), 1.1);
    at_most("bytes a change in the journal", bytes as f64 / changes as f64, 100.0);
    memory(&walback);
}

/// From a commit's own timestamp until the server shows it acknowledged, which comes after the journal's sync.
pub fn latency() {
    let cluster = durable_server();
    let db = Db::create(&cluster, "live", "");
    db.pgbench_init_at(10);
    let (walback, done) = (Walback::protect(&db), AtomicBool::new(false));
    db.psql("checkpoint");
    let (rate, samples) = std::thread::scope(|scope| {
        let stop = OnDrop(|| done.store(true, Relaxed));
        let sampler = scope.spawn(|| {
            let (mut client, mut samples) = (db.connect(), Vec::new());
            let ask = client.prepare("select (confirmed_flush_lsn - '0/0')::int8 from pg_replication_slots").unwrap();
            loop {
                let is_last = done.load(Relaxed);
                samples.push((client.query_one(&ask, &[]).unwrap().get::<_, i64>(0) as u64, Utc::now()));
                if is_last {
                    return samples;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let (rate, end) = (pgbench(&db, &["-Mprepared", "-c4", "-R1000", "-T20"]), db.lsn());
        drained(&walback);
        db.wait_until(&format!("select confirmed_flush_lsn >= '{end}' from pg_replication_slots"));
        drop(stop);
        (rate, sampler.join().unwrap())
    });
    let wait = |txn: &serde_json::Value| {
        let (high, low) = txn["lsn"].as_str().unwrap().split_once('/').unwrap();
        let lsn = u64::from_str_radix(high, 16).unwrap() << 32 | u64::from_str_radix(low, 16).unwrap();
        let (_, seen) = samples[samples.partition_point(|(confirmed, _)| *confirmed <= lsn)];
        1000.0 * (seen - txn["time"].as_str().unwrap().parse::<DateTime<Utc>>().unwrap()).as_seconds_f64()
    };
    let waits = Readings(walback.all("/v1/transactions?op=update&limit=1000").iter().map(wait).collect());
    assert_eq!(waits.0.len().to_string(), db.psql("select count(*) from pgbench_history"));
    println!("Commit to durable in the journal, at {rate:.0} pgbench transactions a second");
    waits.print("median", "ms");
    at_most("99th percentile, ms", waits.at(0.99), 50.0);
    memory(&walback);
}
