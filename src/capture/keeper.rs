//! Finishes what the event trigger could not do without holding up the application.
//!
//! The trigger never waits for a publication, so a table made while all are taken may start out unprotected. Nor can it alter
//! a table that its own transaction is still using, or read the definition of something that is locked or newer than its
//! snapshot. The journal shows all of these.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::link::{Capture, State};
use super::locking::{self, Action};
use crate::error::Result;
use crate::journal::View;
use crate::model::{ChangeSet, Oid, Version};
use crate::postgres::Session;

const TICK: Duration = Duration::from_millis(250);
/// Each try may hold up the table's users for a moment, so a table that stays locked is tried ever more rarely.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

const REREAD_EVERY: Duration = Duration::from_secs(1);

/// `undone` are the events that undos have taken back.
fn owed(versions: &[Version], undone: &ChangeSet) -> Option<(Oid, Action)> {
    let table = &versions.last().filter(|last| !last.dropped)?.def;
    // A table that has been protected and is not now was taken out by someone, and stays out until `init`.
    let is_new = versions.iter().all(|version| version.def.membership.is_none());
    let exclusion = versions.iter().rev().take_while(|version| version.def.membership.is_none()).last();
    match (table.membership, &table.obstacle) {
        _ if !is_new && table.is_withheld() && exclusion.is_some_and(|first| undone.has(first.since)) => {
            Some((table.oid, Action::Readmit))
        }
        (None, None) if is_new && !table.partitioned => Some((table.oid, Action::Enrol)),
        // Without FULL, a listing fails the updates of a table that has no key.
        (None, _) if table.listed => Some((table.oid, Action::Withdraw)),
        (Some(_), Some(_)) => Some((table.oid, Action::Withdraw)),
        _ => None,
    }
}

pub fn run(capture: &Capture) {
    let mut tried: FxHashMap<Oid, (Instant, Duration)> = FxHashMap::default();
    let mut seen = None;
    let mut work = Vec::new();
    let mut reread = Instant::now();

    while !capture.stop.is_cancelled() {
        std::thread::sleep(TICK);
        let is_due = capture.survey.try_lock().is_ok_and(|survey| survey.is_due());
        if is_due
            && matches!(capture.state(), State::Streaming)
            && let Err(error) = capture.reconcile(&capture.stop)
            && !capture.is_stopped()
        {
            tracing::warn!("the catalog cannot be read: {error}");
        }
        let view = capture.journal.view();
        if seen.as_ref().is_none_or(|seen: &View| !std::ptr::eq(seen.history(), view.history())) {
            let undone = view.history().undone();
            work = view.catalog().all().filter_map(|versions| owed(versions, &undone)).collect();
        }
        if !view.catalog().objects.unread.is_empty() && reread.elapsed() > REREAD_EVERY {
            reread = Instant::now();
            _ = read_again(capture, &view).inspect_err(|error| tracing::warn!("a definition cannot be read: {error}"));
        }
        seen = Some(view);
        tried.retain(|table, _| work.iter().any(|(owed, _)| owed == table));
        let is_due = |(table, _): &&(Oid, Action)| tried.get(table).is_none_or(|(at, pause)| at.elapsed() > *pause);
        let due: Vec<_> = work.iter().filter(is_due).copied().collect();
        if due.is_empty() || !matches!(capture.state(), State::Streaming) {
            continue;
        }
        if let Err(error) = settle(capture, &due)
            && !capture.is_stopped()
        {
            tracing::warn!("a table's protection cannot be brought up to date: {error}");
        }
        for (table, _) in due {
            let pause = tried.get(&table).map_or(2 * TICK, |(_, pause)| LONGEST_PAUSE.min(*pause * 2));
            tried.insert(table, (Instant::now(), pause));
        }
    }
}

fn settle(capture: &Capture, due: &[(Oid, Action)]) -> Result<()> {
    // A backlog may show a debt that has long been paid.
    let view = capture.sync(&capture.stop)?;
    let session = Session::connect(&capture.settings)?;
    let undone = view.history().undone();
    let mut still = due.iter().filter_map(|(table, _)| owed(view.catalog().versions(*table), &undone));
    still.try_for_each(|(table, action)| locking::act(&session, table, action).map(drop))
}

fn read_again(capture: &Capture, view: &View) -> Result<()> {
    let units = serde_json::to_string(&view.catalog().objects.unread)?;
    let sql = "select walback.emit(jsonb_build_object('schema', account))
               from walback.account(array(select jsonb_array_elements($1::text::jsonb))) account where account -> 'unread' <> account -> 'units'";
    capture.ask(|session| session.execute(sql, &[&units])).map(drop)
}
