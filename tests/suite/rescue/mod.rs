//! `rescue`, on servers that have no logical WAL and nothing of walback's.

mod accidents;
mod evidence;
mod online;
mod showing;

use std::path::PathBuf;
use std::process::Command;

use crate::support::{Cluster, Db, Ran, Walback, server};

pub const ARCHIVING: &str = "archive_mode = on\narchive_command = 'mkdir -p ../wal && cp %p ../wal/%f'";

pub fn unprotected_server() -> Cluster {
    server(&format!("wal_level = replica\nmax_prepared_transactions = 5\n{ARCHIVING}"))
}

/// Returns where it is.
pub fn base_backup(cluster: &Cluster, name: &str, flags: &[&str]) -> String {
    let dir = cluster.dir.path().join(name);
    _ = std::fs::remove_dir_all(&dir);
    let mut backup = cluster.as_owner("pg_basebackup");
    Ran::of(backup.args(["-d", &cluster.url("postgres"), "-N", "-c", "fast", "-D"]).arg(&dir).args(flags)).exits(0);
    dir.display().to_string()
}

pub fn wal_folder(cluster: &Cluster) -> String {
    cluster.dir.path().join("wal").display().to_string()
}

/// Returns the name of the last file, once the archive has it.
pub fn archive_all(cluster: &Cluster) -> String {
    let admin = Db::at(cluster, "postgres");
    let last = admin.psql("select pg_walfile_name(pg_create_restore_point('end'))").trim().to_owned();
    admin.psql("select pg_switch_wal()");
    admin.wait_until(&format!("select coalesce(last_archived_wal >= '{last}', false) from pg_stat_archiver"));
    last
}

/// A copy of the database `live` as it is now: of its files, or through a dump.
pub fn copy_of(cluster: &Cluster, name: &str, is_dumped: bool) -> String {
    let admin = Db::at(cluster, "postgres");
    let template = if is_dumped { "template0" } else { "live" };
    admin.psql(&format!("drop database if exists {name} with (force); create database {name} template {template}"));
    if is_dumped {
        let dump = Ran::of(admin.tool("pg_dump").arg(cluster.url("live"))).exits(0).stdout;
        // Some scenarios' functions need it.
        Db::at(cluster, name).psql(&dump.replace("set_config('search_path', ''", "set_config('search_path', 'public'"));
    }
    cluster.url(name)
}

/// A database `live` that has had a base backup.
pub struct Unprotected {
    pub walback: Walback,
    pub db: Db,
    pub backup: String,
    pub cluster: Cluster,
}

impl Unprotected {
    pub fn new(setup: &str) -> Self {
        let cluster = unprotected_server();
        let db = Db::create(&cluster, "live", setup);
        let rig = Self { walback: Walback::new(&db.url), db, backup: base_backup(&cluster, "backup", &[]), cluster };
        std::fs::create_dir(rig.scratch()).unwrap();
        rig
    }

    pub fn scratch(&self) -> PathBuf {
        self.cluster.dir.path().join("scratch")
    }

    pub fn command(&self, evidence: &[&str], flags: &[&str]) -> Command {
        let mut command = self.walback.command(&[&["rescue"], evidence, flags].concat());
        command.env("WALBACK_SCRATCH_DIR", self.scratch());
        command
    }

    /// It must leave no file behind.
    #[track_caller]
    pub fn with(&self, evidence: &[&str], flags: &[&str]) -> Ran {
        let ran = Ran::of(&mut self.command(evidence, flags));
        assert_eq!(std::fs::read_dir(self.scratch()).unwrap().count(), 0, "{}", ran.stderr);
        ran
    }

    #[track_caller]
    pub fn preview(&self, flags: &[&str]) -> Ran {
        self.with(&["--backup", &self.backup, "--wal", &wal_folder(&self.cluster)], flags)
    }

    #[track_caller]
    pub fn rescue(&self, flags: &[&str]) -> Ran {
        self.preview(&[flags, &["--execute", "--yes"]].concat())
    }
}
