//! A follower's thread. It reads only the journal, so it needs no source and keeps none of its WAL.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::apply::SqlEvaluator;
use crate::error::{Code, Error, Kind, Problem, Result};
use crate::journal::View;
use crate::model::Lsn;
use crate::postgres::runtime;
use crate::redo::RedoService;
use crate::redo::documents::RedoOptions;
use crate::redo::plan::{LeftOutWork, Position, check_coverage};
use crate::redo::replay::{Replay, end_at};
use crate::select::{Selector, Stop};

const TICK: Duration = Duration::from_millis(100);
/// An idle follower also finds out this way that its target has gone.
const SEQUENCES_EVERY: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
pub struct FollowerConfig {
    pub name: String,
    pub created_at: DateTime<Utc>,
    /// Of the last pause, resume, skip or the like.
    pub commanded_at: Option<DateTime<Utc>>,
    #[serde(rename = "terms")]
    pub options: RedoOptions,
    /// The patterns as they were typed.
    pub schemas: Vec<String>,
    pub target_id: String,
    pub delay: Duration,
    pub paused: bool,
    /// Apply up to here, whatever the delay, and no further.
    pub until: Option<Stop>,
    /// What the first load or the last `apply-up-to` could not bring.
    #[serde(default)]
    pub missing: Vec<String>,
}

#[derive(Default)]
pub struct Worker {
    cancel: CancellationToken,
    thread: Mutex<Option<JoinHandle<()>>>,
    problem: Mutex<Option<Problem>>,
    arrived: AtomicBool,
    /// Since when it has got no further, if it has been held up.
    held_up: Mutex<Option<Instant>>,
}

/// Stops short of a gap, so that all before it is applied. Fails only once there is no getting any further.
fn way(
    view: &View,
    from: &Position,
    stop: Stop,
    groups: &[Selector],
    options: &RedoOptions,
) -> Result<(Position, bool)> {
    let (to, later) = end_at(view, from, Some(stop))?;
    let Err(error) = check_coverage(view, (from, &to), &options.extent(groups)) else {
        return Ok((to, later.is_some()));
    };
    let gap = view
        .history()
        .gaps
        .iter()
        .map(|gap| gap.from_lsn)
        .find(|lsn| (from.lsn..to.lsn).contains(lsn))
        .ok_or(error.clone())?;
    let (short, _) = end_at(view, from, Some(Stop::Lsn(Lsn(gap.0 - 1))))?;
    check_coverage(view, (from, &short), &options.extent(groups))?;
    if short.next > from.next { Ok((short, false)) } else { Err(error) }
}

/// A two-way follower cannot leave a command out, as other redos are told to.
fn with_way_out(error: Error, options: &RedoOptions) -> Error {
    let is_about_a_command = error.is(Code::ValuesUnknown) || error.is(Code::CommandRejected);
    if options.two_way.is_none() || !is_about_a_command {
        return error;
    }
    error.hint("mend the target if that can be done; otherwise stop writing there, export what it has not sent, remove both followers, and pair anew with --load")
}

fn fault() -> Error {
    Error::failed(Code::Internal, "the follower stopped on a fault in walback")
}

impl Worker {
    /// `None` for a follower that is paused.
    pub fn start(redos: &Arc<RedoService>, config: &FollowerConfig) -> Option<Arc<Self>> {
        let worker = (!config.paused).then(Arc::<Self>::default)?;
        let own = worker.clone();
        let redos = redos.clone();
        let config = config.clone();
        *worker.thread.lock().expect("it is new") = Some(std::thread::spawn(move || own.run(&redos, &config)));
        Some(worker)
    }

    /// Returns once it has ended. A commit that has begun goes through.
    pub fn stop(&self) {
        self.cancel.cancel();
        let thread = self.thread.lock().expect("a request panicked").take();
        thread.map(JoinHandle::join);
    }

    pub fn problem(&self) -> Option<Problem> {
        let has_ended = self.thread.lock().expect("a request panicked").as_ref().is_some_and(JoinHandle::is_finished);
        if has_ended && !self.has_arrived() {
            return Some(*fault().hint("start it again with `walback follow resume`").problem);
        }
        self.problem.lock().expect("a follower panicked").clone()
    }

    /// It has got as far as it was told to go.
    pub fn has_arrived(&self) -> bool {
        self.arrived.load(Relaxed)
    }

    fn report(&self, name: &str, error: Option<&Error>) {
        let mut problem = self.problem.lock().expect("a request panicked");
        self.held_up.lock().expect("a request panicked").take_if(|_| error.is_none());
        let new = error.map(|error| (*error.problem).clone());
        match &new {
            _ if new == *problem => {}
            Some(new) => tracing::warn!("follower {name} is stalled: {new}"),
            None => tracing::info!("follower {name} goes on"),
        }
        *problem = new;
    }

    fn is_moving(&self) -> bool {
        self.held_up.lock().expect("a request panicked").get_or_insert_with(Instant::now).elapsed() < LONGEST_PAUSE
    }

    /// Applies up to `config.until` on the caller's thread.
    pub fn catch_up(redos: &RedoService, config: &FollowerConfig, cancel: CancellationToken) -> Result<()> {
        let worker = Self { cancel, ..Self::default() };
        loop {
            match worker.follow(redos, config) {
                Err(error) if matches!(error.kind, Kind::Contended | Kind::Stale) && worker.is_moving() => {}
                done => return done,
            }
        }
    }

    fn run(&self, redos: &RedoService, config: &FollowerConfig) {
        let mut pause = Duration::ZERO;
        while !self.cancel.is_cancelled() {
            let followed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.follow(redos, config)));
            match followed.unwrap_or_else(|_| Err(fault().hint("report it with the log of `serve`"))) {
                // The application of a two-way follower's target often has a row for a moment.
                Err(error) if matches!(error.kind, Kind::Contended | Kind::Stale) && self.is_moving() => pause = TICK,
                Err(error) if error.kind != Kind::Cancelled => {
                    pause = if self.problem().is_some() { LONGEST_PAUSE.min(pause * 2) } else { TICK };
                    self.report(&config.name, Some(&with_way_out(error, &config.options)));
                }
                ended => return self.arrived.store(ended.is_ok(), Relaxed),
            }
            runtime().block_on(async { self.cancel.run_until_cancelled(tokio::time::sleep(pause)).await });
        }
    }

    fn follow(&self, redos: &RedoService, config: &FollowerConfig) -> Result<()> {
        let options = &config.options;
        let mut resolved = redos.capture.journal.view();
        let mut replay = Replay::open(redos, options, &resolved, false, &self.cancel)?;
        if replay.progress.id != config.target_id {
            return Err(Error::refused(Code::TargetMoved, "the target is another database than the follower had")
                .hint("remove the follower, and add it again"));
        }
        if replay.progress.commanded_at > config.commanded_at.or(Some(config.created_at)) {
            return Err(Error::refused(
                Code::CommandLost,
                "a pause, a skip or another command for this follower is lost",
            )
            .detail("a data directory was lost before its archive had that")
            .hint("run `walback follow pause`, give again any skip that `follow list` lacks, and resume"));
        }
        replay.pairing.iter_mut().for_each(|pairing| pairing.may_go_alone = config.until.is_some());
        // A crash may have come between the target's commit and our record of it.
        replay.begin_prepared(&Default::default())?;
        replay.commit()?;
        if replay.pairing.is_some() {
            replay.part_starts()?;
        }
        let mut groups = options.standing_groups(&resolved)?;
        let mut advanced = None::<Instant>;
        let mut is_told = false;
        let mut peers = 0;
        loop {
            let started = Instant::now();
            let view = redos.capture.journal.view();
            if !std::ptr::eq(view.history(), resolved.history()) {
                groups = options.standing_groups(&view)?;
                resolved = view.clone();
                is_told = false;
            }
            let due = match redos.samples.now() {
                _ if config.delay.is_zero() => Some(Stop::Lsn(view.position())),
                now => now.map(|now| Stop::Time(now - config.delay)),
            };
            if let Some(stop) = config.until.or(due) {
                let from = replay.progress.position.clone();
                let (to, is_followed) = way(&view, &from, stop, &groups, options)?;
                let omitted = LeftOutWork::find(
                    &view,
                    &mut groups,
                    from.next..to.next,
                    &mut SqlEvaluator::new(redos.capture.applier(), &self.cancel),
                    Some(&redos.scratch),
                )?;
                replay.advance(&view, to.next, omitted, &mut |_| self.report(&config.name, None))?;
                let has_passed = match stop {
                    Stop::Lsn(last) => view.position() >= last,
                    Stop::Time(last) => {
                        redos.samples.now().is_some_and(|now| now > last + Duration::from_secs(1))
                            || view.last_commit_time() > Some(last)
                    }
                };
                if config.until.is_some() && (is_followed || has_passed && to.next == view.end()) {
                    return replay.advance_sequences();
                }
            }
            if replay.pairing.is_some() && !std::mem::replace(&mut is_told, true) {
                replay.tell_unfollowed(&groups)?;
            }
            let is_regrouped = std::mem::replace(&mut peers, redos.group.size()) != peers;
            if is_regrouped || advanced.is_none_or(|at| at.elapsed() > SEQUENCES_EVERY) {
                // Under an application that draws on it, a sequence cannot be moved safely.
                if replay.pairing.is_some() {
                    // A source that is away has no news.
                    replay.pass_cards().or_else(|error| match error.kind {
                        Kind::Unavailable => replay.session.run(""),
                        _ => Err(error),
                    })?;
                } else {
                    replay.advance_sequences()?;
                }
                advanced = Some(Instant::now());
            }
            self.report(&config.name, None);
            replay.session.pause(TICK.saturating_sub(started.elapsed()))?;
        }
    }
}
