//! Watches for relapses after each undo, for `status`.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use chrono::{TimeDelta, Utc};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use crate::capture::Capture;
use crate::error::Result;
use crate::journal::View;
use crate::model::{ChangeSet, EventId, Mark};
use crate::select::{Relapses, undo_name};

const WATCHED_FOR: TimeDelta = TimeDelta::days(1);
const TICK: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(60);
/// How long `status` waits for the watch to catch up.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Relapsed {
    /// The job of the undo or, for a script, its plan.
    pub job: String,
    /// The later row changes whose bad values are still there.
    pub changes: u64,
}

/// What was found before an event.
#[derive(Default)]
pub struct RelapseWatch(Mutex<(EventId, Vec<Relapsed>)>);

/// The undos in force of the last day, oldest first, each with its first event.
fn recent(view: &View) -> Vec<(EventId, String)> {
    let standing = view.history().standing(&ChangeSet::default()).0.into_iter();
    let recent = standing.take_while(|(undo, _)| Utc::now() - undo.time < WATCHED_FOR);
    let mut undos: Vec<_> = recent.map(|(undo, mark)| (undo.events.start, undo_name(mark).clone())).collect();
    undos.reverse();
    undos
}

impl RelapseWatch {
    pub fn run(&self, capture: &Capture) {
        let mut state = None;
        while !capture.is_stopped() {
            let pause = self.look(&capture.journal.view(), &mut state).map_or_else(
                |error| {
                    tracing::warn!("the watch for relapses starts again in a minute: {}", error.summary());
                    state = None;
                    AFTER_FAILURE
                },
                |()| TICK,
            );
            std::thread::sleep(pause);
        }
    }

    /// `state` has the time at which it was begun: it must not grow for ever where there is an undo every day.
    fn look(&self, view: &View, state: &mut Option<(Instant, Relapses)>) -> Result<()> {
        let undos = recent(view);
        state.take_if(|(begun, _)| undos.is_empty() || WATCHED_FOR.to_std().is_ok_and(|day| begun.elapsed() > day));
        let mut found = Vec::new();
        if let Some((first, _)) = undos.first() {
            let is_watched = |name: &String| undos.iter().any(|(_, own)| own == name);
            let (_, relapses) = state.get_or_insert_with(|| (Instant::now(), Relapses::new(*first, &view.scratch())));
            if relapses.cursor < view.end() {
                relapses.advance(view, &|mark: &Mark| is_watched(undo_name(mark)), &CancellationToken::new())?;
            }
            let open = relapses.counts().filter(|(job, _)| is_watched(job));
            found.extend(open.map(|(job, changes)| Relapsed { job: job.clone(), changes }));
        }
        *self.0.lock().expect("the watch panicked") = (view.end(), found);
        Ok(())
    }

    /// With `waits`, it gives the watch a moment to read as far as the view.
    pub fn found(&self, view: &View, waits: bool) -> Vec<Relapsed> {
        let started = Instant::now();
        let waits = waits && !recent(view).is_empty();
        loop {
            let (end, found) = self.0.lock().expect("the watch panicked").clone();
            if end >= view.end() || !waits || started.elapsed() > PATIENCE {
                return found;
            }
            std::thread::sleep(TICK / 10);
        }
    }
}
