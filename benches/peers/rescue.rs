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

pub const SETTINGS: &str = "fsync = on\nshared_buffers = 512MB\nautovacuum = off\narchive_mode = on
                            archive_command = 'test ! -d ../wal || cp %p ../wal/%f'";

/// The base backup and the archived WAL of a server that has [`SETTINGS`].
pub struct Archiving<'a> {
    cluster: &'a Cluster,
    db: &'a Db,
    backup: String,
    wal: String,
}

impl<'a> Archiving<'a> {
    pub fn new(cluster: &'a Cluster, db: &'a Db) -> Self {
        let [backup, wal] = ["backup", "wal"].map(|name| cluster.dir.path().join(name).display().to_string());
        Self { cluster, db, backup, wal }
    }

    pub fn flush(&self) {
        let last = self.db.psql("select pg_walfile_name(pg_create_restore_point('end'))");
        self.db.psql("select pg_switch_wal(); checkpoint");
        self.db.wait_until(&format!("select last_archived_wal >= '{last}' from pg_stat_archiver"));
    }

    /// In place of the last one, and of its WAL.
    pub fn back_up(&self) {
        self.flush();
        [&self.backup, &self.wal].iter().for_each(|dir| _ = std::fs::remove_dir_all(dir));
        Ran::of(self.cluster.as_owner("/bin/mkdir").arg(&self.wal)).exits(0);
        let flags = ["-d", &self.db.url, "-D", &self.backup, "-N", "-c", "fast"];
        Ran::of(self.cluster.as_owner("pg_basebackup").args(flags)).exits(0);
    }

    /// Its operator knows the transaction, the column and the `rows`, and has turned `fsync` off.
    pub fn merge_by_hand(&self, xid: &str, rows: &str) {
        let mut copy = Cluster::empty(self.cluster.bin.clone(), false).unwrap();
        Ran::of(copy.as_owner("/bin/cp").arg("-r").arg(&self.backup).arg(copy.data())).exits(0);
        let settings = format!(
            "archive_mode = off\nfsync = off\nrestore_command = 'cp {}/%f %p'\nrecovery_target_xid = {xid}
             recovery_target_inclusive = off\nrecovery_target_action = promote\nhot_standby = off\n",
            self.wal
        );
        std::fs::write(copy.data().join("postgresql.auto.conf"), settings).unwrap();
        std::fs::write(copy.data().join("recovery.signal"), "").unwrap();
        copy.start().unwrap();
        let file = copy.dir.path().join("old").display().to_string();
        Db::at(&copy, "live").psql(&format!("\\copy (select id, b from big where {rows}) to '{file}'"));
        self.db.psql(&format!(
            "create temp table old (id int, b text);\n\\copy old from '{file}'\nanalyze old;
             update big set b = old.b from old where big.id = old.id and big.b = 'gone'"
        ));
    }
}

pub fn run() {
    let cluster = server(&format!("{SETTINGS}\nwal_level = replica"));
    let db = Db::create(&cluster, "live", &big_table(10 * rows()));
    let (sound, walback, archiving) = (digest(&db), Walback::new(&db.url), Archiving::new(&cluster, &db));
    let Archiving { backup, wal, .. } = &archiving;
    // Each starts from the same packed table, a new backup and a checkpoint.
    let damage = || {
        db.psql("vacuum full big; vacuum analyze big");
        archiving.back_up();
        let xid = db.commit("update big set b = 'gone' where id % 10 = 0");
        archiving.flush();
        xid
    };
    let (mut own, mut floor, mut peak) = (Readings::default(), Readings::default(), 0);
    for _ in 0..rounds() {
        let xid = damage();
        let words = ["rescue", "--backup", backup, "--wal", wal, "--xid", &xid, "--execute", "--yes"];
        own.time(|| peak = peak.max(rescue(&walback, &words)));
        assert_eq!(digest(&db), sound);
        let xid = damage();
        floor.time(|| archiving.merge_by_hand(&xid, "id % 10 = 0"));
        assert_eq!(digest(&db), sound);
    }
    floor.print("point-in-time restore and merge by hand", "s");
    own.print("rescue", "s");
    at_most("ratio", own.median() / floor.median(), 1.5);
    at_most("peak memory of the rescue, MiB", peak as f64, 256.0);
}
