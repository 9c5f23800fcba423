//! A base backup and its WAL, checked against the live server: the commits in it, and servers at chosen ones.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::backup::{BaseBackup, Label, LeftOut, Recovery, Repository, Server, Target, find_server};
use super::commits::Commits;
use super::facts::end_of_wal;
use super::setting::Setting;
use super::wal::{Archive, Reader, Scan, Supply, Timelines};
use crate::error::{Code, Error, Result};
use crate::model::sql::{literal, sql};
use crate::model::{Lsn, Oid, keywords};
use crate::postgres::{Session, Settings};

/// Where the backups are.
pub enum Backups {
    One(PathBuf, Supply),
    PgBackRest(String),
}

pub struct Past<'a> {
    setting: &'a Setting<'a>,
    backup: BaseBackup,
    pub label: Label,
    pub archive: Archive<'a>,
    postgres: PathBuf,
    /// The end of the live server's WAL when this was opened.
    pub end: Lsn,
}

pub fn too_new(detail: String) -> Error {
    Error::failed(Code::BackupTooNew, "the backup was not finished before the damage")
        .detail(detail)
        .hint("use an older backup, or select only what committed after this one")
}

impl Backups {
    /// Tries `work` with the newest backup that can be old enough, and then with older ones.
    pub fn with<T>(&self, setting: &Setting, commits: &Commits, mut work: impl FnMut(&Past) -> Result<T>) -> Result<T> {
        let Setting { workspace, facts, cancel, .. } = setting;
        let postgres = find_server(facts.version);
        match self {
            Self::One(path, supply) => {
                let backup = BaseBackup::open(path, workspace, facts, cancel)?;
                work(&Past::open(setting, backup, supply.clone(), postgres)?)
            }
            Self::PgBackRest(stanza) => {
                let repository = Repository::open(stanza, facts)?;
                let old_enough =
                    repository.backups.iter().filter(|own| own.ends_before(commits.since, commits.from_lsn));
                let mut candidates = &repository.backups[..old_enough.count().max(1)];
                loop {
                    let (newest, older) = candidates.split_last().expect("there is one at least");
                    (setting.tell)(&format!("restoring pgBackRest's backup {}", newest.label));
                    let (backup, supply) = repository.restore(newest, workspace, cancel)?;
                    match Past::open(setting, backup, supply, postgres.clone()).and_then(|past| work(&past)) {
                        Err(error)
                            if (error.is(Code::BackupTooNew) || error.is(Code::TimelineChanged))
                                && !older.is_empty() =>
                        {
                            candidates = older
                        }
                        done => return done,
                    }
                }
            }
        }
    }
}

impl<'a> Past<'a> {
    fn open(setting: &'a Setting<'a>, backup: BaseBackup, supply: Supply, postgres: Result<PathBuf>) -> Result<Self> {
        let label = backup.label(&setting.facts)?;
        if let Supply::Folder(dir) = &supply
            && let Err(why) = fs_err::read_dir(dir)
        {
            return Err(Error::usage(Code::BadEvidence, format!("{} cannot be used as a WAL archive", dir.display()))
                .detail(why.to_string())
                .hint("name the directory that archive_command copies to"));
        }
        let mut archive =
            Archive::new(setting.workspace, (supply, backup.dir.join("pg_wal")), &setting.live, &setting.cancel)?;
        archive.forget_all()?;
        let (end, timeline) = end_of_wal(&setting.live)?;
        let changed = |detail: String| {
            Error::failed(Code::TimelineChanged, "the backup is not of the source's timeline")
                .detail(format!(
                    "it is of timeline {}, the source is on timeline {timeline}, and {detail}",
                    label.timeline
                ))
                .hint("use a backup of the source's own past, with an archive that has its .history files")
        };
        archive.timelines = Timelines::only(timeline);
        if timeline > 1 {
            let name = format!("{timeline:08X}.history");
            let history = archive.fetch(&name)?.map(fs_err::read_to_string).transpose()?;
            match history.and_then(|text| Timelines::parse(&text, timeline)) {
                Some(timelines) => archive.timelines = timelines,
                None if label.timeline == timeline => {}
                None => return Err(changed(format!("the archive lacks {name}"))),
            }
        }
        if archive.timelines.at(label.checkpoint) != label.timeline || label.checkpoint > end {
            return Err(changed("the source's history had parted from the backup's before that was taken".into()));
        }
        Ok(Self { setting, backup, label, archive, postgres: postgres?, end })
    }

    pub fn scan(&self) -> Result<Scan<'_>> {
        let mut checkpoint = Reader::at(&self.archive, self.label.checkpoint);
        let reader = Reader::at(&self.archive, self.label.start);
        let mut scan = Scan::new(&mut checkpoint, reader, self.setting.facts.database_oid)?
            .ok_or_else(|| checkpoint.ending().0)?;
        scan.backup_end = self.label.end;
        Ok(scan)
    }

    /// After a scan that has stopped short of `wanted`: an error if a file is missing, or else what is not archived yet.
    pub fn shortfall(&self, scan: &Scan, wanted: Lsn) -> Result<Option<Error>> {
        if scan.reader.position() >= wanted.min(self.end) {
            return Ok(None);
        }
        match scan.reader.ending() {
            (error, true) => Err(error),
            (error, false) => Ok(Some(
                error.hint("if it has not been archived yet, run select pg_switch_wal() in the source and try again"),
            )),
        }
    }

    /// Fetches what a scan that keeps no files has read up to a position.
    pub fn fetch_wal(&self, end: Option<Lsn>) -> Result<()> {
        let Archive { timelines, segment_bytes, .. } = &self.archive;
        let mut segments = end.into_iter().flat_map(|end| self.label.start.0 / segment_bytes..=end.0 / segment_bytes);
        segments.try_for_each(|segment| self.archive.fetch(&timelines.file_name(segment, *segment_bytes)).map(drop))
    }

    /// Starts a server for each target. They lack the tables that have these files.
    pub fn recover(&self, scan: &Scan, targets: Vec<Target>, left_out: BTreeSet<Oid>) -> Result<Vec<Server>> {
        let Setting { workspace, facts, tell, .. } = self.setting;
        let last = targets.last().map_or(Lsn(0), |target| target.lsn);
        if let Some(lsn) = scan.new_tablespace.filter(|lsn| *lsn <= last) {
            return Err(Error::failed(Code::RecoveryFailed, "a tablespace was created after the backup")
                .detail(format!("replaying LSN {lsn} would write to its directory, which may be the source's"))
                .hint(
                    "use a newer backup, or restore copies on another machine and name them with --before and --after",
                ));
        }
        let has_database = self.backup.dir.join(format!("base/{}", facts.database_oid)).exists();
        let left_out = LeftOut { database: facts.database_oid, other_databases: has_database, files: left_out };
        let recovery = Recovery { workspace, archive: &self.archive, postgres: &self.postgres, left_out };
        recovery.run((&self.backup, self.label.start), &targets, tell)
    }

    /// A session in a server's database, once that has reached its target.
    pub fn connect(&self, server: &mut Server) -> Result<Session> {
        let Setting { facts, cancel, .. } = self.setting;
        server.wait(cancel)?;
        let socket = server.socket_dir().to_string_lossy();
        // Whatever the database or the role is set to load or run stays off.
        let mut options =
            "-c session_preload_libraries= -c local_preload_libraries= -c session_replication_role=replica".to_owned();
        options += if facts.version >= 17 { " -c event_triggers=off" } else { "" };
        let words = [
            ("host", &*socket),
            ("port", "5432"),
            ("user", &facts.superuser),
            ("dbname", &facts.database),
            ("options", &options),
        ];
        let settings =
            Settings::resolve_with(&words.map(|(key, value)| keywords::format(key, value)).join(" "), &|_| None)?;
        let session = Session::connect(&settings).map_err(|error| {
            Error::failed(Code::RecoveryFailed, format!("the recovered backup has no database {} to read", facts.database))
                .detail(error.summary())
                .hint("a rescue needs the database under its present name; else restore copies and name them with --before and --after")
        })?;
        let session = session.cancelled_by(cancel);
        // They would keep their locks.
        for name in
            session.column::<String>("select gid from pg_prepared_xacts where database = current_database()", &[])?
        {
            session.run(sql!("rollback prepared {}", literal(&name)))?;
        }
        Ok(session)
    }
}
