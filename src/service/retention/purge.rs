//! `walback purge`.

use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::{Held, Retention, first_since, holds, limit};
use crate::error::{Error, Result};
use crate::journal::{Needed, View};
use crate::model::{EventId, Outcome, time};

/// How long to wait for capture to come to the end of a transaction, or for the journal to be current.
const CAPTURE_WAIT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PurgeRequest {
    /// A time with its zone, or one like `3d ago`.
    pub before: String,
    /// Also discard what points, followers, plans and table copies need.
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Purged {
    /// `partial` if something holds history from before the time.
    pub outcome: Outcome,
    pub dry_run: bool,
    pub before: DateTime<Utc>,
    pub transactions: u64,
    /// Of segments. One that is discarded only in part stays on disk until the rest is.
    pub freed_bytes: u64,
    /// Whether there is such a segment.
    pub lingers: bool,
    /// What needs history from before the time. With `force`, what has lost it.
    pub held_by: Vec<Held>,
}

impl Retention {
    pub fn purge(&self, request: &PurgeRequest, cancel: &CancellationToken) -> Result<Purged> {
        let force = request.force;
        let dry_run = request.dry_run;
        let journal = &self.redos.capture.journal;
        let before = time::past(&request.before)?.first;
        let _turn = self.turn();
        // A purge is also the way out of a full disk, when capture is not running.
        let is_current = self.redos.capture.sync_within(CAPTURE_WAIT, cancel).is_ok();
        let view = journal.view();
        let scope = self.redos.capture.scope().ok();
        let wanted = first_since(&view, before)?;
        let holds = self.holds(&view)?;
        let (free, mut held_by) = limit(&view, wanted, &holds)?;
        let end = if force { wanted } else { free };
        if is_current && !dry_run && !force {
            let outrun = view.outrun(DateTime::<Utc>::MAX_UTC, end)?;
            if !outrun.is_empty() {
                self.redos.capture.copy(&outrun, &outrun)?;
            }
        }
        let needed = holds::for_losses(&view, scope.as_ref(), end, !force && (!dry_run || !is_current))?;
        let mut transactions = 0;
        let nothing = Needed::new();
        let stopped = view.discardable(end, &needed, |_| transactions += u64::from(!force))?;
        if force {
            view.discardable(end, &nothing, |_| transactions += 1)?;
        }
        let end = match &stopped {
            Some((txn, _)) if !force => txn.events.start,
            _ => end,
        };
        held_by.splice(..0, stopped.map(|stopped| Held::by_copy(&view, &stopped)));
        let (freed_bytes, lingers) = extents_before(&view, end);
        if cancel.is_cancelled() {
            return Err(Error::cancelled());
        } else if !dry_run {
            self.seal(&view, end);
            drop(view);
            journal.discard(end, &nothing, false)?;
            journal.sweep(Duration::ZERO)?;
            let view = journal.view();
            self.expire_records(&view, before, if force { &[] } else { &holds })?;
            tracing::warn!("purged {transactions} transactions: {}", view.horizon().describe());
            self.state().held_by.clear();
        }
        let outcome = if held_by.is_empty() || force { Outcome::Complete } else { Outcome::Partial };
        Ok(Purged { outcome, dry_run, before, transactions, freed_bytes, lingers, held_by })
    }

    /// Seals the open segment if it has events before `end`. If that takes too long, retention deletes it later.
    fn seal(&self, view: &View, end: EventId) {
        let mut extents = view.extents().iter().rev();
        let Some((open, _)) = extents.next().filter(|(_, open)| !open.is_empty) else { return };
        if extents.next().is_some_and(|(_, sealed)| sealed.end >= end) {
            return;
        }
        let journal = &self.redos.capture.journal;
        let started = Instant::now();
        journal.seal_soon(view);
        while journal.view().extents().keys().next_back() == Some(open) && started.elapsed() < CAPTURE_WAIT {
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}

/// The size of the segments that end by an event, and whether another has something before it.
fn extents_before(view: &View, end: EventId) -> (u64, bool) {
    let whole = || view.extents().values().filter(|extent| extent.end <= end && !extent.is_empty);
    let reach = whole().map(|extent| extent.end).max().unwrap_or(view.horizon().event);
    (whole().map(|extent| extent.bytes).sum(), reach < end)
}
