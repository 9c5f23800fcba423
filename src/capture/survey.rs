//! Looks for schema changes that no event trigger has reported, and journals them.
//!
//! Where there are no event triggers, it journals all definitions whenever the catalog has moved. Otherwise it reads
//! again only the units that have lost a row, or have one from a transaction that the journal does not have for them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::link::{Capture, Look};
use crate::catalog::normalize;
use crate::error::Result;
use crate::journal::View;
use crate::model::{Lsn, ObjectId, SchemaChange, Xid};
use crate::postgres::Session;

const DIGEST: &str = "select pg_current_wal_insert_lsn()::text, pg_current_snapshot()::text,
  (select coalesce(sum(hashint8(id::int8 << 31 # writer::text::int8)), 0) from walback.catalog_entries())";
/// Units are read so many at a time, so that no call keeps the shared connection for long.
const UNITS_AT_ONCE: usize = 50;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// The pause between two looks is at least so many times as long as a look.
const PAUSE_FACTOR: u32 = 100;

/// The units that the catalog may not have as the journal does.
fn suspects(session: &Session, view: &View, since: Xid) -> Result<Vec<ObjectId>> {
    let objects = &view.catalog().objects;
    let written = "select coalesce(json_agg(json_build_array(unit, writers::text[])), '[]')::text from walback.units_written($1::text::xid8)";
    let written: Vec<(ObjectId, Vec<Xid>)> = session.json(written, &[&since.to_string()])?;
    let is_news = |(unit, writers): &&(ObjectId, Vec<Xid>)| writers.iter().any(|xid| !objects.has_writer(*unit, *xid));
    let mut units: BTreeSet<ObjectId> = written.iter().filter(is_news).map(|(unit, _)| *unit).collect();

    let present = "select array(select class::int8 << 32 | id::int8 from walback.catalog_entries() order by 1)";
    let present: Vec<i64> = session.value(present, &[])?;
    let is_present = |ObjectId(class, id, _)| present.binary_search(&(i64::from(class) << 32 | i64::from(id))).is_ok();
    let own_entries = objects.current().filter(|object| object.id.2 == 0 && object.id.1 != 0);
    let gone = own_entries.filter(|object| !is_present(object.address()));
    units.extend(gone.map(|object| object.unit));
    // What is taken from these leaves no row with a writer.
    units.extend(
        objects.current().filter(|object| object.kind <= crate::model::ObjectKind::Defaults).map(|own| own.unit),
    );
    Ok(units.into_iter().collect())
}

impl Capture {
    /// Journals what differs. Afterwards the journal has every schema change that committed before this call.
    pub fn reconcile(&self, cancel: &CancellationToken) -> Result<()> {
        let mut survey = self.survey.lock().expect("a survey panicked");
        let started = Instant::now();
        let row = self.ask(|session| session.row(DIGEST, &[]))?;
        let look =
            Look { lsn: row.get::<_, &str>(0).parse()?, snapshot: row.get::<_, &str>(1).parse()?, digest: row.get(2) };
        survey.due = Some(Instant::now() + SHORTEST_PAUSE.max(started.elapsed() * PAUSE_FACTOR));
        let as_before = survey.last.as_ref().map(|last| last.lsn);
        if survey.last.as_ref().is_some_and(|last| last.digest == look.digest) {
            survey.last = Some(look);
            return Ok(());
        }
        if self.journal.view().history().unwatched.is_some() {
            let as_before = as_before.map(|lsn| lsn.to_string());
            self.ask(|session| session.execute("select walback.announce($1::text::pg_lsn)", &[&as_before]))?;
            survey.last = Some(look);
            return Ok(());
        }
        let view = self.sync_within(Duration::MAX, cancel)?;
        let since = survey.last.as_ref().map_or(view.history().read_whole_at, |last| last.snapshot.horizon());
        let mut is_whole = true;
        for units in self.ask(|session| suspects(session, &view, since))?.chunks(UNITS_AT_ONCE) {
            is_whole &= self.reread(&view, units, as_before)?.is_whole;
        }
        if is_whole {
            survey.last = Some(look);
        }
        Ok(())
    }

    /// Reads some units again, and journals them if they are not as `view` has them. `as_before` is a position at
    /// which they were.
    pub fn reread(&self, view: &View, units: &[ObjectId], as_before: Option<Lsn>) -> Result<Reread> {
        let sql = "select walback.account(array(select jsonb_array_elements($1::text::jsonb)))::text";
        let units = serde_json::to_string(units)?;
        let account: SchemaChange = self.ask(|session| {
            // Under one snapshot, or a command that commits meanwhile would show in part.
            session.run("begin isolation level repeatable read")?;
            let account = session.json(sql, &[&units]);
            session.run("rollback").and(account)
        })?;
        let account = SchemaChange { reconciles: true, as_before, ..account };
        let mut reading = account.clone();
        normalize(&mut reading, view.catalog());
        let objects = &view.catalog().objects;
        let is_read_at_last = |unit| objects.unread.contains(unit) && !reading.unread.contains(unit);
        let is_news =
            !objects.agree(&reading) || !reading.rewritten.is_empty() || reading.units.iter().any(is_read_at_last);
        if is_news {
            // What is locked keeps the definition that it has.
            let note = serde_json::json!({"schema": SchemaChange { recheck: true, ..account }}).to_string();
            self.ask(|session| session.execute("select walback.emit($1::text::jsonb)", &[&note]))?;
        }
        Ok(Reread { is_news, is_whole: reading.unread.is_empty() })
    }
}

pub struct Reread {
    pub is_news: bool,
    /// None of the units was locked.
    pub is_whole: bool,
}
