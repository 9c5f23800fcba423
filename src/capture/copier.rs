//! Takes a copy of each table that lacks one: at `init`, and after a rewrite, a gap or a lapse of protection. A
//! table that has been written gets a new one when its last is old, since that keeps all later history from expiring.
//!
//! The table is locked against DDL first and the snapshot taken second, so the copy has one definition. A second
//! connection watches for anyone who waits for the first, and the copy is then given up at once and tried later.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::link::{Capture, State};
use crate::catalog::as_journaled;
use crate::error::{Code, Error, Kind, Result};
use crate::journal::{TableCopy, View};
use crate::model::sql::sql;
use crate::model::{Oid, TableDef, WITHHELD, copy_text};
use crate::postgres::Session;

const TICK: Duration = Duration::from_millis(250);
const WATCH_EVERY: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

pub struct Copier<'a> {
    capture: &'a Capture,
    bytes_per_second: u64,
    reader: Option<Session>,
    watcher: Session,
}

/// The protected tables whose rows could not be rebuilt if they were lost now.
pub fn uncopied(view: &View) -> impl Iterator<Item = &TableDef> {
    let tables = view.catalog().current().filter(|table| table.membership.is_some());
    tables.filter(|table| view.rebuildable_since(table.oid).is_none()).map(|table| &**table)
}

impl<'a> Copier<'a> {
    pub fn new(capture: &'a Capture, bytes_per_second: u64) -> Result<Self> {
        Ok(Self { capture, bytes_per_second, reader: None, watcher: Session::connect(&capture.settings)? })
    }

    /// False if the table was locked or unreadable, if someone came to wait for it, or if there is no room.
    pub fn copy(&mut self, table: &TableDef) -> Result<bool> {
        let reader = self.reader.take().map_or_else(|| Session::connect(&self.capture.settings), Ok)?;
        let reader = reader.cancelled_by(&self.capture.stop);
        let process: i32 = reader.value("select pg_backend_pid()", &[])?;
        let done = AtomicBool::new(false);
        let gave_way = AtomicBool::new(false);
        let copied = std::thread::scope(|scope| {
            let watch = scope.spawn(|| {
                let sql = "select pg_terminate_backend($1) from pg_locks where not granted and $1 = any(pg_blocking_pids(pid)) limit 1";
                while !done.load(Relaxed) && !gave_way.load(Relaxed) {
                    gave_way.store(self.watcher.execute(sql, &[&process]).map_or(true, |found| found > 0), Relaxed);
                    std::thread::park_timeout(WATCH_EVERY);
                }
            });
            let copied = self.read(&reader, table, &gave_way);
            done.store(true, Relaxed);
            watch.thread().unpark();
            copied
        });
        match copied {
            Ok(()) => self.reader = if gave_way.load(Relaxed) { None } else { Some(reader) },
            Err(error) if gave_way.load(Relaxed) || error.kind == Kind::Contended || error.is_state("42") => {
                return Ok(false);
            }
            // What is wrong with one table must not keep the others from being copied.
            Err(error)
                if error.is(Code::NoRoom)
                    || error.is(Code::TooLarge)
                    || error.sqlstate.is_some() && error.kind == Kind::Failed =>
            {
                tracing::warn!("{} cannot be copied: {error}", table.qualified());
                return Ok(false);
            }
            Err(error) => return Err(error),
        }
        Ok(true)
    }

    fn read(&self, session: &Session, table: &TableDef, gave_way: &AtomicBool) -> Result<()> {
        let name = table.quoted();
        let lsn = session.insert_position()?;
        session.run(sql!(
            "begin isolation level repeatable read read only; lock table only {name} in access share mode nowait",
            name
        ))?;
        let sql = "select pg_current_snapshot()::text, walback.describe(array[$1::oid])::text, (extract(epoch from now()) * 1e6)::int8";
        let found = session.row(sql, &[&table.oid])?;
        let live = serde_json::from_str::<Vec<TableDef>>(found.get(1))?.pop();
        let moved = || Error::new(Kind::Contended, Code::Locked, "the table is being altered");
        let live = live.filter(|live| live.qualified() == table.qualified()).ok_or_else(moved)?;
        let view = self.capture.journal.view();
        let live = as_journaled(live, view.catalog());
        // Only the journal knows which columns are excluded, and it may not have the latest yet.
        if !view.catalog().excluded.rules.is_empty()
            && view.catalog().now(live.oid).is_none_or(|own| !own.same_rows(&live))
        {
            return Err(moved());
        }
        let time = chrono::DateTime::from_timestamp_micros(found.get(2)).unwrap_or_default();
        let has_labels = live.columns.iter().any(|column| !column.type_facts.is_empty());
        let mut file = self.capture.journal.copies().begin(TableCopy::new(
            live.clone(),
            found.get::<_, &str>(0).parse()?,
            lsn,
            time,
        ))?;

        let excluded = view.catalog().excluded.places(&live);
        let started = Instant::now();
        let mut bytes = 0;
        // A query would be planned, and the planner runs some of the owner's code.
        session.copy_out(sql!("copy {name} to stdout{}", view.catalog().encoding.copy_options(), name), |data| {
            bytes += data.len() as u64;
            let ahead =
                Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64).saturating_sub(started.elapsed());
            if ahead > Duration::from_millis(20) {
                std::thread::sleep(ahead);
            }
            if gave_way.load(Relaxed) || self.capture.stop.is_cancelled() {
                return Err(moved());
            }
            if excluded.is_empty() {
                file.write(&data)
            } else {
                file.write(&copy_text::replace(&data, &excluded, &WITHHELD))
            }
        })?;
        session.run("commit")?;
        // No table lock keeps an enum's label from being renamed halfway through.
        if has_labels {
            let now: Vec<TableDef> = session.json("select walback.describe(array[$1::oid])::text", &[&table.oid])?;
            now.into_iter().find(|now| as_journaled(now.clone(), view.catalog()).same_rows(&live)).ok_or_else(moved)?;
        }
        file.finish()
    }
}

/// The thread in `serve`. A table that keeps being locked is tried ever more rarely.
pub fn run(capture: &Capture, renew_after: Option<Duration>) {
    let mut looked = Instant::now();
    let mut outrun = Vec::new();
    let mut tried: FxHashMap<Oid, (Instant, Duration)> = FxHashMap::default();
    let (mut seen, mut work): (Option<(View, u64)>, Vec<TableDef>) = (None, Vec::new());
    while !capture.stop.is_cancelled() {
        std::thread::sleep(TICK);
        let view = capture.journal.view();
        let copied = capture.journal.copies().bytes();
        if let Some(age) = renew_after.filter(|age| looked.elapsed() > LONGEST_PAUSE.min(*age / 10)) {
            // Damage that it meets is a gap by the next time.
            outrun = view.outrun(crate::model::time::ago(age), view.end()).unwrap_or_default();
            looked = Instant::now();
            seen = None;
        }
        if seen.as_ref().is_none_or(|(old, bytes)| !std::ptr::eq(old.history(), view.history()) || *bytes != copied) {
            work = owed(&view, &outrun).cloned().collect();
            tried.retain(|table, _| work.iter().any(|owed| owed.oid == *table));
            // `init` may have changed the choice of tables, and it leaves a note in the journal.
            if let Some(Ok(scope)) = (!work.is_empty()).then(|| capture.scope()) {
                work.retain(|table| scope.wants_copy(table));
            }
            seen = Some((view.clone(), copied));
        }
        let is_due = |table: &&TableDef| tried.get(&table.oid).is_none_or(|(at, pause)| at.elapsed() > *pause);
        let due: Vec<Oid> = work.iter().filter(is_due).map(|table| table.oid).collect();
        if due.is_empty() || !matches!(capture.state(), State::Streaming) {
            continue;
        }
        seen = None;
        drop(view);
        match capture.copy(&due, &outrun) {
            Ok(copied) => outrun.retain(|table| !copied.contains(table)),
            Err(_) if capture.is_stopped() => {}
            Err(error) => tracing::warn!("a table cannot be copied: {error}"),
        }
        for table in due {
            let pause = tried.get(&table).map_or(TICK, |(_, pause)| LONGEST_PAUSE.min(*pause * 2));
            tried.insert(table, (Instant::now(), pause));
        }
    }
}

fn owed<'a>(view: &'a View, outrun: &[Oid]) -> impl Iterator<Item = &'a TableDef> {
    let renewed = outrun.iter().filter(|table| view.rebuildable_since(**table).is_some());
    uncopied(view).chain(renewed.filter_map(|table| view.catalog().now(*table)).map(|table| &**table))
}

impl Capture {
    /// No copy is being taken for as long as the result lives.
    pub fn hold_copying(&self) -> std::sync::MutexGuard<'_, u64> {
        self.copy_rate.lock().expect("the copier panicked")
    }

    /// Copies those of the `due` tables that lack a copy or are `outrun`, and returns the ones that it could.
    pub fn copy(&self, due: &[Oid], outrun: &[Oid]) -> Result<Vec<Oid>> {
        let rate = self.hold_copying();
        // A backlog may show a table that has long been dropped.
        let view = self.sync(&self.stop)?;
        let scope = self.scope()?;
        let work: Vec<_> =
            owed(&view, outrun).filter(|table| due.contains(&table.oid) && scope.wants_copy(table)).cloned().collect();
        drop(view);
        let mut copier = Copier::new(self, *rate)?;
        let mut copied = Vec::new();
        for table in work {
            copied.extend(copier.copy(&table)?.then_some(table.oid));
        }
        Ok(copied)
    }
}
