//! A base backup as a plain directory, and the checks that it is one of the live server.

use std::io::Read;
use std::path::{Path, PathBuf};

use fs_err as fs;
use indicatif::ProgressBar;
use tokio_util::sync::CancellationToken;

use crate::error::{Code, Error, Result};
use crate::model::{Lsn, Oid};
use crate::rescue::compressed;
use crate::rescue::facts::Facts;
use crate::rescue::workspace::Workspace;

/// The state in `pg_control` of a server that was stopped cleanly.
const SHUT_DOWN: u64 = 1;

pub struct BaseBackup {
    pub dir: PathBuf,
    /// It has been unpacked for us, so its files may be moved.
    pub is_ours: bool,
}

pub struct Label {
    pub start: Lsn,
    pub checkpoint: Lsn,
    pub timeline: u32,
    /// Where it becomes consistent, unless a record in the WAL says so.
    pub end: Option<Lsn>,
}

fn unusable(path: &Path, detail: impl Into<String>) -> Error {
    Error::usage(Code::BadEvidence, format!("{} cannot be used as a base backup", path.display()))
        .detail(detail)
        .hint("name the directory that pg_basebackup wrote, in its plain or its tar format")
}

/// The database whose directory a path inside a backup leads into.
pub fn database_of(path: &Path) -> Option<Oid> {
    match path.iter().filter_map(|part| part.to_str()).collect::<Vec<_>>()[..] {
        ["base", database, _] | ["pg_tblspc", _, _, database, _] => database.parse().ok(),
        _ => None,
    }
}

fn tar_named(dir: &Path, stem: &str) -> Option<PathBuf> {
    compressed::SUFFIXES.iter().map(|suffix| dir.join(format!("{stem}.tar{suffix}"))).find(|file| file.exists())
}

impl Drop for BaseBackup {
    fn drop(&mut self) {
        if self.is_ours {
            _ = fs::remove_dir_all(&self.dir);
        }
    }
}

impl BaseBackup {
    /// `given` is a directory in either format, or its `base.tar`.
    pub fn open(given: &Path, workspace: &Workspace, live: &Facts, cancel: &CancellationToken) -> Result<Self> {
        let found = fs::metadata(given).map_err(|why| unusable(given, why.to_string()))?;
        if given.join("PG_VERSION").exists() {
            return Ok(Self { dir: given.to_owned(), is_ours: false });
        }
        let (beside, base) = match found.is_dir() {
            true => (given, tar_named(given, "base")),
            false => (given.parent().unwrap_or(given), Some(given.to_owned())),
        };
        if found.is_dir() {
            fs::read_dir(given).map_err(|why| unusable(given, why.to_string()))?;
        }
        let base = base.ok_or_else(|| unusable(given, "it has neither a file PG_VERSION nor a base.tar"))?;
        let size = fs::metadata(&base)?.len();
        workspace.require_room(size.max(live.cluster_bytes), "the unpacked backup")?;
        let dir = workspace.private("unpacked")?;
        unpack(&base, &dir, cancel)?;
        let map = fs::read_to_string(dir.join("tablespace_map")).unwrap_or_default();
        for tablespace in map.lines().filter_map(|line| line.split(' ').next()?.parse::<Oid>().ok()) {
            let tar = tar_named(beside, &tablespace.to_string());
            let tar =
                tar.ok_or_else(|| unusable(given, format!("the tablespace's {tablespace}.tar is not beside it")))?;
            unpack(&tar, &dir.join(format!("pg_tblspc/{tablespace}")), cancel)?;
        }
        if let Some(tar) = tar_named(beside, "pg_wal") {
            unpack(&tar, &dir.join("pg_wal"), cancel)?;
        }
        match dir.join("PG_VERSION").exists() {
            true => Ok(Self { dir, is_ours: true }),
            false => Err(unusable(&base, "it has no file PG_VERSION")),
        }
    }

    /// Its label, once it is known to be a backup of the live server.
    pub fn label(&self, live: &Facts) -> Result<Label> {
        let read = |name: &str| fs::read(self.dir.join(name)).map_err(|why| unusable(&self.dir, why.to_string()));
        let version = String::from_utf8_lossy(&read("PG_VERSION")?).trim().to_owned();
        if version != live.version.to_string() {
            return Err(Error::failed(Code::WrongVersion, format!("the backup is of PostgreSQL version {version}"))
                .detail(format!("the source has version {}, whose WAL cannot be replayed on it", live.version))
                .hint(
                    "use a backup from after the upgrade, or restore copies and name them with --before and --after",
                ));
        }
        let control = read("global/pg_control")?;
        let field =
            |at: usize| control.get(at..).and_then(|rest| rest.first_chunk()).map_or(0, |own| u64::from_le_bytes(*own));
        if field(0) != live.system {
            return Err(Error::failed(Code::AnotherCluster, "the backup is of another cluster")
                .detail(format!("its system identifier is {}, and the source's is {}", field(0), live.system))
                .hint("name a backup of the server in --source, or restore copies and name them with --before and --after"));
        }
        if !self.dir.join("backup_label").exists() && field(16) as u32 as u64 == SHUT_DOWN {
            let checkpoint = Lsn(field(32));
            return Ok(Label { start: checkpoint, checkpoint, timeline: field(48) as u32, end: Some(checkpoint) });
        }
        let label = fs::read_to_string(self.dir.join("backup_label"))
            .map_err(|_| unusable(&self.dir, "it has no backup_label, and is not of a server that was shut down"))?;
        let value = |name: &str| label.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        if value("INCREMENTAL FROM LSN:").is_some() {
            return Err(unusable(&self.dir, "it is incremental").hint("make a full one of it with pg_combinebackup"));
        }
        let parsed = || {
            Some(Label {
                start: value("START WAL LOCATION:")?.parse().ok()?,
                checkpoint: value("CHECKPOINT LOCATION:")?.parse().ok()?,
                timeline: value("START TIMELINE:")?.parse().ok()?,
                // That of a standby ends where its control file says.
                end: (value("BACKUP FROM:") == Some("standby")).then(|| Lsn(field(136))),
            })
        };
        parsed().ok_or_else(|| unusable(&self.dir, "its backup_label cannot be read"))
    }
}

/// Only files and directories, so that nothing leads out of it.
fn unpack(tar: &Path, dir: &Path, cancel: &CancellationToken) -> Result<()> {
    let damaged = |why: std::io::Error| unusable(tar, why.to_string());
    let spinner = ProgressBar::new_spinner().with_message(format!("unpacking {:?}", tar.display().to_string()));
    fs::create_dir_all(dir)?;
    let mut archive = tar::Archive::new(compressed::open(tar).map_err(damaged)?);
    for entry in archive.entries().map_err(damaged)? {
        let mut entry = entry.map_err(damaged)?;
        let kind = entry.header().entry_type();
        if cancel.is_cancelled() {
            return Err(Error::cancelled());
        } else if kind.is_file() || kind.is_dir() {
            entry.unpack_in(dir).map_err(damaged)?;
        }
        spinner.tick();
    }
    spinner.finish_and_clear();
    // A compressed stream is checked at its end.
    archive.into_inner().read_to_end(&mut Vec::new()).map(drop).map_err(damaged)
}
