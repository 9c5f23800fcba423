//! A rescue from a base backup, beside a point-in-time restore and a merge by hand.

use std::process::Stdio;

use crate::measure::*;
use crate::support::{Cluster, Db, Ran, Walback, big_table, server};
use crate::undo::digest;

/// The peak memory of a rescue, in MiB.
fn rescue(walback: &Walback, words: &[&str]) -> u64 {
    let mut process = walback.command(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let mut peak = 0;
    loop {
        let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap_or_default();
        let high = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse::<u64>().ok());
        peak = peak.max(high.unwrap_or(0) / 1024);
        if let Some(ended) = process.try_wait().unwrap() {
            assert!(ended.success());
            return peak;
        }
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
}

/// Its operator knows the transaction, the column and the rows, and has turned `fsync` off.
fn by_hand(cluster: &Cluster, db: &Db, xid: &str) {
    let (mut copy, dir) = (Cluster::empty(cluster.bin.clone(), false).unwrap(), cluster.dir.path().display());
    Ran::of(copy.as_owner("/bin/cp").arg("-r").arg(format!("{dir}/backup")).arg(copy.data())).exits(0);
    let settings = format!(
        "archive_mode = off\nfsync = off\nrestore_command = 'cp {dir}/wal/%f %p'\nrecovery_target_xid = {xid}
         recovery_target_inclusive = off\nrecovery_target_action = promote\nhot_standby = off\n"
    );
    std::fs::write(copy.data().join("postgresql.auto.conf"), settings).unwrap();
    std::fs::write(copy.data().join("recovery.signal"), "").unwrap();
    copy.start().unwrap();
    let file = copy.dir.path().join("old").display().to_string();
    Db::at(&copy, "live").psql(&format!("\\copy (select id, b from big where id % 10 = 0) to '{file}'"));
    db.psql(&format!(
        "create temp table old (id int, b text);\n\\copy old from '{file}'\nanalyze old;
         update big set b = old.b from old where big.id = old.id and big.b = 'gone'"
    ));
}

pub fn run() {
    let settings = "fsync = on\nshared_buffers = 512MB\nautovacuum = off\nwal_level = replica\narchive_mode = on
                    archive_command = 'mkdir -p ../wal && cp %p ../wal/%f'";
    let cluster = server(settings);
    let db = Db::create(&cluster, "live", &big_table(10 * rows()));
    let (sound, walback) = (digest(&db), Walback::new(&db.url));
    let [backup, wal] = ["backup", "wal"].map(|name| cluster.dir.path().join(name).display().to_string());
    let archive = || {
        let last = db.psql("select pg_walfile_name(pg_create_restore_point('end'))");
        db.psql("select pg_switch_wal(); checkpoint");
        db.wait_until(&format!("select last_archived_wal >= '{last}' from pg_stat_archiver"));
    };
    // Each starts from the same packed table, a new backup and a checkpoint.
    let damage = || {
        db.psql("vacuum full big; vacuum analyze big");
        archive();
        [&backup, &wal].iter().for_each(|dir| _ = std::fs::remove_dir_all(dir));
        let flags = ["-d", &db.url, "-D", &backup, "-N", "-c", "fast"];
        Ran::of(cluster.as_owner("pg_basebackup").args(flags)).exits(0);
        let xid = db.commit("update big set b = 'gone' where id % 10 = 0");
        archive();
        xid
    };
    let (mut own, mut floor, mut peak) = (Readings::default(), Readings::default(), 0);
    for _ in 0..rounds() {
        let xid = damage();
        let words = ["rescue", "--backup", &backup, "--wal", &wal, "--xid", &xid, "--execute", "--yes"];
        own.time(|| peak = peak.max(rescue(&walback, &words)));
        assert_eq!(digest(&db), sound);
        let xid = damage();
        floor.time(|| by_hand(&cluster, &db, &xid));
        assert_eq!(digest(&db), sound);
    }
    floor.print("point-in-time restore and merge by hand", "s");
    own.print("rescue", "s");
    at_most("ratio", own.median() / floor.median(), 1.5);
    at_most("peak memory of the rescue, MiB", peak as f64, 256.0);
}
