//! A pgBackRest repository, through that program and its own configuration.

use std::path::Path;
use std::process::{Command, Stdio};

use chrono::{DateTime, Utc};
use indicatif::ProgressBar;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use super::base::BaseBackup;
use crate::error::{Code, Error, Result};
use crate::model::Lsn;
use crate::model::keywords::shell_word;
use crate::postgres::dump;
use crate::rescue::facts::Facts;
use crate::rescue::wal::Supply;
use crate::rescue::workspace::Workspace;

/// Whatever its configuration says, it must write only where we tell it to.
const CONFINED: [&str; 4] =
    ["--reset-pg1-host", "--log-level-file=off", "--log-level-console=off", "--log-level-stderr=warn"];

#[derive(Deserialize)]
struct Stanza {
    backup: Vec<Listed>,
    db: Vec<Cluster>,
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    message: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Cluster {
    id: u32,
    repo_key: u32,
    system_id: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Reference {
    id: u32,
    repo_key: u32,
}

#[derive(Deserialize)]
struct Stop<T> {
    stop: T,
}

#[derive(Deserialize)]
struct Size {
    size: u64,
}

#[derive(Deserialize)]
pub struct Listed {
    pub label: String,
    database: Reference,
    timestamp: Stop<i64>,
    lsn: Option<Stop<Lsn>>,
    info: Size,
}

impl Listed {
    pub fn ends_before(&self, time: Option<DateTime<Utc>>, lsn: Option<Lsn>) -> bool {
        time.is_none_or(|time| self.timestamp.stop < time.timestamp())
            && lsn.zip(self.lsn.as_ref()).is_none_or(|(lsn, own)| own.stop <= lsn)
    }
}

pub struct Repository {
    stanza: String,
    /// Those of the live cluster, oldest first. There is one at least.
    pub backups: Vec<Listed>,
}

impl Repository {
    pub fn open(stanza: &str, live: &Facts) -> Result<Self> {
        let unusable = |detail: String| {
            Error::usage(Code::BadEvidence, format!("pgBackRest has no backup in the stanza {stanza}"))
                .detail(detail)
                .hint("see what `pgbackrest info` says; PGBACKREST_CONFIG names another configuration")
        };
        let mut info = Command::new("pgbackrest");
        let said = info.arg(format!("--stanza={stanza}")).args(["--output=json", "info"]).output().map_err(|why| {
            Error::failed(Code::ToolMissing, "pgbackrest cannot be run")
                .detail(why.to_string())
                .hint("put it on the PATH")
        })?;
        let all = || String::from_utf8_lossy(&[&said.stdout[..], &said.stderr].concat()).trim().to_owned();
        let found = serde_json::from_slice::<Vec<Stanza>>(&said.stdout).ok().and_then(|mut stanzas| stanzas.pop());
        let Stanza { backup: mut backups, db, status } = found.ok_or_else(|| unusable(all()))?;
        if backups.is_empty() {
            return Err(unusable(status.message));
        }
        backups.retain(|Listed { database, .. }| {
            db.iter().any(|own| (own.id, own.repo_key, own.system_id) == (database.id, database.repo_key, live.system))
        });
        if backups.is_empty() {
            return Err(Error::failed(Code::AnotherCluster, format!("the stanza {stanza} is of another cluster"))
                .detail(format!("none of its backups has the source's system identifier, {}", live.system))
                .hint("name the stanza of the server in --source"));
        }
        backups.sort_by_key(|backup| backup.timestamp.stop);
        Ok(Self { stanza: stanza.to_owned(), backups })
    }

    pub fn restore(
        &self,
        backup: &Listed,
        workspace: &Workspace,
        cancel: &CancellationToken,
    ) -> Result<(BaseBackup, Supply)> {
        workspace.require_room(backup.info.size, "the restored backup")?;
        let [dir, tablespaces, control] = ["unpacked", "tablespaces", "control"].map(|name| workspace.emptied(name));
        let (dir, control) = (dir?, control?);
        let option = |name: &str, path: &Path| format!("--{name}={}", path.display());
        let mut restore = Command::new("pgbackrest");
        restore.args([format!("--stanza={}", self.stanza), format!("--set={}", backup.label)]).args(CONFINED);
        restore.args([format!("--repo={}", backup.database.repo_key), option("pg1-path", &dir)]);
        restore.args([option("tablespace-map-all", &tablespaces?), option("lock-path", &control)]);
        restore.arg(option("spool-path", &control));
        restore.args([
            "--reset-tablespace-map",
            "--reset-link-map",
            "--no-link-all",
            "--no-delta",
            "--reset-db-include",
        ]);
        restore.args(["--reset-db-exclude", "restore"]).stdin(Stdio::null()).stdout(Stdio::null());
        let spinner = ProgressBar::new_spinner().with_message(format!("restoring {}", backup.label));
        dump::run(restore, || {
            spinner.tick();
            if cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }
        })?;
        spinner.finish_and_clear();
        // It finds a cluster's WAL by that cluster's control file.
        fs_err::create_dir_all(control.join("global"))?;
        fs_err::copy(dir.join("global/pg_control"), control.join("global/pg_control"))?;
        let words = [format!("--stanza={}", self.stanza), option("pg1-path", &control)];
        let words = words.map(|word| shell_word(&word).replace('%', "%%")).join(" ");
        let fetch = format!("pgbackrest {words} {} --no-archive-async archive-get %f %p", CONFINED.join(" "));
        Ok((BaseBackup { dir, is_ours: true }, Supply::Command(fetch)))
    }
}
