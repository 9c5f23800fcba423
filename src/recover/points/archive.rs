//! Dumps the source under a snapshot whose place in the journal is known, and restores such a dump.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::apply::target;
use crate::capture::Server;
use crate::error::{Error, Kind, Result};
use crate::journal::Window;
use crate::model::name::{qualified, quote};
use crate::model::{Note, Oid, Snapshot, TableDef, words};
use crate::plan::replay::Position;
use crate::postgres::{Session, dump};
use crate::recover::Recovery;
use crate::recover::redo::{Progress, connect};

const ATTEMPTS: u32 = 3;

/// What a dump lacks because tables are excluded.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LeftOut {
    pub tables: Vec<String>,
    /// The foreign keys into those, which would have no parents: each by its OID, schema, table and name.
    keys: Vec<(Oid, String, String, String)>,
}

/// What is known of an archive.
pub struct Dumped {
    pub position: Position,
    /// The major version of the `pg_dump` that wrote it.
    pub dumper: u32,
    pub left_out: LeftOut,
}

impl LeftOut {
    fn of(session: &Session, excluded: &[&Arc<TableDef>]) -> Result<Self> {
        let sql = "select k.oid, nspname::text, relname::text, conname::text
                   from pg_constraint k join pg_class c on c.oid = conrelid join pg_namespace n on n.oid = relnamespace
                   where contype = 'f' and conparentid = 0 and conrelid <> all($1)
                     and (confrelid = any($1) or exists (select from pg_partition_tree(confrelid) where relid::oid = any($1)))";
        let keys = session.query(sql, &[&excluded.iter().map(|table| table.oid).collect::<Vec<_>>()])?;
        Ok(Self {
            tables: excluded.iter().filter(|table| !table.partitioned).map(|table| table.qualified()).collect(),
            keys: keys.iter().map(|row| (row.get(0), row.get(1), row.get(2), row.get(3))).collect(),
        })
    }

    pub fn keys(&self) -> Vec<String> {
        self.keys.iter().map(|(_, schema, table, name)| format!("{name} of {}", qualified(schema, table))).collect()
    }

    /// Whether a line of the archive's table of contents is one of the keys, or its comment.
    fn covers(&self, line: &str) -> bool {
        let plain = line.replace('"', "");
        self.keys.iter().any(|(oid, schema, table, name)| {
            line.contains(&format!(" {oid} FK CONSTRAINT "))
                || plain.contains(&format!(" COMMENT {schema} CONSTRAINT {name} ON {table} ").replace('"', ""))
        })
    }
}

/// A snapshot that others can read under for as long as this lives.
pub struct Exported {
    session: Session,
    pub id: String,
    snapshot: Snapshot,
    pub position: Position,
}

fn disturbed(detail: String) -> Error {
    Error::refused("schema_busy", "the schema changed while the copy was taken")
        .detail(detail)
        .hint("take it again when no migration is running")
}

/// Whether a line of an archive's table of contents is one of ours, or is there in any new database.
fn is_unwanted(line: &str) -> bool {
    let entry = line.splitn(4, ' ').nth(3).unwrap_or_default();
    ["EVENT TRIGGER - walback_", "PUBLICATION - walback_inserts ", "PUBLICATION - walback_changes ", "SCHEMA - public "]
        .iter()
        .any(|start| entry.starts_with(start))
        || entry.starts_with("TRIGGER ") && entry.contains(" walback_attribution_")
        || entry.starts_with("PUBLICATION TABLE ") && entry.contains(" walback_changes ")
}

impl Recovery {
    pub(super) fn export(&self, cancel: &CancellationToken) -> Result<Exported> {
        let session = Session::connect(&self.capture.settings)?;
        let lsn = session.value::<String>("select pg_current_wal_lsn()::text", &[])?.parse()?;
        session.run("begin isolation level repeatable read read only")?;
        let row = session.row("select pg_export_snapshot(), pg_current_snapshot()::text", &[])?;
        let snapshot: Snapshot = row.get::<_, &str>(1).parse()?;
        let position = Position::of_snapshot(&self.capture.sync(cancel)?, &snapshot, lsn)?;
        Ok(Exported { session, id: row.get(0), snapshot, position })
    }

    /// A snapshot hides later rows, but not a TRUNCATE, a rewrite, or a new definition of something that it sees.
    pub(super) fn check_undisturbed(&self, exported: &Exported, cancel: &CancellationToken) -> Result<()> {
        let view = self.capture.sync(cancel)?;
        let (catalog, mut found) = (view.catalog(), Vec::new());
        let is_old =
            |states: &[crate::model::State]| states.first().is_some_and(|first| exported.snapshot.sees(first.xid));
        for entry in view.entries(Window::from_event(exported.position.next))? {
            let txn = entry?.txn;
            for (id, note) in txn.notes.iter().filter(|_| !exported.snapshot.sees(txn.xid)) {
                let changed =
                    catalog.objects.changes_from(*id).next().filter(|(at, _)| at == id).map_or(&[][..], |(_, ids)| ids);
                let is_old_table =
                    |table: &u32| is_old(catalog.objects.states(crate::model::ObjectId::relation(*table)));
                found.extend(match note {
                    Note::Truncate(table) if is_old_table(table) => Some(format!("TRUNCATE {}", catalog.name(*table))),
                    Note::Schema(change)
                        if change.rewritten.iter().any(is_old_table)
                            || changed.iter().any(|id| is_old(catalog.objects.states(*id))) =>
                    {
                        change.command.as_ref().map(|command| command.describe())
                    }
                    _ => None,
                });
            }
        }
        if found.is_empty() { Ok(()) } else { Err(disturbed(words::list(found))) }
    }

    /// Writes an archive of the source, or of some schemas, without the rows of excluded tables.
    pub(in crate::recover) fn dump(
        &self,
        file: &Path,
        schemas: &[String],
        cancel: &CancellationToken,
    ) -> Result<Dumped> {
        let watcher = Session::connect(&self.capture.settings)?.cancelled_by(cancel);
        let (program, version) = dump::find("pg_dump", Server::read(&watcher)?.version / 10_000)?;
        let application = format!("walback point {}", hex::encode(rand::random::<[u8; 4]>()));
        // Whoever waits for the dump's locks has the application queue up behind it.
        let give_way = "select pg_terminate_backend(a.pid) from pg_locks l, pg_stat_activity a
                        where not l.granted and a.application_name = $1 and a.pid = any(pg_blocking_pids(l.pid)) limit 1";
        let mut attempt = 0;
        loop {
            attempt += 1;
            let exported = self.export(cancel)?;
            let mut command = dump::connected(&program, &self.capture.settings, &exported.session, &application);
            command.args([
                "--format=custom",
                "--compress=1",
                "--no-sync",
                "--no-subscriptions",
                "--exclude-schema=walback",
            ]);
            command.args(
                schemas
                    .iter()
                    .map(|pattern| format!("--schema={pattern}"))
                    .chain((!schemas.is_empty()).then(|| "--extension=*".into())),
            );
            let view = self.capture.journal.view();
            let excluded: Vec<_> = view.catalog().current().filter(|table| table.is_withheld()).collect();
            let left_out = LeftOut::of(&watcher, &excluded)?;
            let no_rows = |table: &&Arc<TableDef>| {
                format!("--exclude-table-data={}.{}", quote(&table.schema), quote(&table.name))
            };
            command.args(excluded.iter().map(no_rows));
            command.arg(format!("--snapshot={}", exported.id)).arg("--file").arg(file);
            let dumped = dump::run(&mut command, || match watcher.execute(give_way, &[&application])? {
                0 => Ok(()),
                _ => Err(disturbed("a command came to wait for the copy's locks, and the copy gave way".into())),
            });
            // pg_dump's own failure is often the result of such a change.
            let is_own = |error: &Error| error.problem.code == "schema_busy";
            match if dumped.as_ref().is_err_and(|error| error.kind != Kind::Failed) {
                dumped
            } else {
                self.check_undisturbed(&exported, cancel).and(dumped)
            } {
                Err(error) if is_own(&error) && attempt < ATTEMPTS => watcher.pause(Duration::from_millis(500))?,
                done => return done.map(|()| Dumped { position: exported.position, dumper: version, left_out }),
            }
        }
    }

    pub(in crate::recover) fn require_empty(&self, target: &Session) -> Result<()> {
        target::first_object(target)?.map_or(Ok(()), |object| {
            Err(Error::refused("target_not_empty", "the target is not empty")
                .detail(format!("it has the {object}"))
                .hint("create a new database, and name that"))
        })
    }

    /// Fills a database from an archive, in one transaction, and gives it its position. It must be empty, unless the
    /// archive is to go `beside` what it has.
    pub(in crate::recover) fn restore(
        &self,
        file: &Path,
        Dumped { position, dumper, left_out }: Dumped,
        point: Option<&str>,
        (typed, beside): (&str, bool),
        cancel: &CancellationToken,
    ) -> Result<()> {
        let (session, server) = connect(self, typed, cancel, true)?;
        (!beside).then(|| self.require_empty(&session)).transpose()?;
        let (program, _) = dump::find("pg_restore", dumper)?;
        let (contents, wanted) =
            (tempfile::NamedTempFile::new_in(&self.scratch)?, tempfile::NamedTempFile::new_in(&self.scratch)?);
        dump::run(Command::new(&program).arg("--list").arg("--file").arg(contents.path()).arg(file), || Ok(()))?;
        let contents = String::from_utf8_lossy(&fs_err::read(contents.path())?).into_owned();
        let lines: Vec<_> = contents.lines().filter(|line| !is_unwanted(line) && !left_out.covers(line)).collect();
        fs_err::write(wanted.path(), lines.join("\n") + "\n")?;
        let mut command = dump::connected(&program, &self.targets.settings(typed)?, &session, "walback");
        command.args(["--single-transaction", "--use-list"]).arg(wanted.path()).arg(file);
        dump::run(&mut command, || if cancel.is_cancelled() { Err(Error::cancelled()) } else { Ok(()) }).map_err(|error| match error.kind {
            Kind::Failed => error.hint("the target is as it was; it needs the source's roles (pg_dumpall --roles-only), tablespaces and extensions, and for some schemas whatever they use of others"),
            _ => error,
        })?;
        let session = session.cancelled_by(&CancellationToken::new());
        session.run("begin")?;
        target::create_progress(&session)?;
        let progress = Progress::new(self.capture.journal.identity(), &server, position, point.map(str::to_owned));
        target::write_progress(&session, &progress)?;
        session.commit()?;
        session.run("analyze")
    }
}
