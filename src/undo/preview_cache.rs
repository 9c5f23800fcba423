//! Keeps a large preview's evaluation for its run, which then only has to catch up.
//!
//! The evaluation cannot leave the thread that made it, so the job comes to that thread. It holds no lock and no
//! snapshot. It is given up when the journal gets any schema change, undo or gap, or another plan needs the memory.

use std::sync::mpsc::{RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tokio_util::sync::{CancellationToken, DropGuard};

use super::UndoService;
use super::evaluate::UndoSession;
use super::run::Run;
use super::spec::UndoSpec;
use crate::error::Result;
use crate::jobs::{Job, Plan};
use crate::postgres::runtime;

/// A smaller plan is evaluated again in no time.
const FEWEST_ROWS: u64 = 10_000;
const KEPT_FOR: Duration = Duration::from_secs(300);
const POLL: Duration = Duration::from_millis(100);

type JobHandover = (Job, CancellationToken, Sender<Job>);

/// The plan that is cached, if one is.
#[derive(Default)]
pub struct PreviewCache(Mutex<Option<(String, Sender<JobHandover>)>>);

/// Passes a cancellation on for as long as the result lives.
fn forward(from: &CancellationToken, to: &CancellationToken) -> DropGuard {
    let from = from.clone();
    let to = to.clone();
    let ended = CancellationToken::new();
    let guard = ended.clone().drop_guard();
    runtime().spawn(async move {
        tokio::select! {
            biased;
            () = ended.cancelled() => {}
            () = from.cancelled() => to.cancel(),
        }
    });
    guard
}

fn is_worth_keeping(plan: &Plan) -> bool {
    let request = &plan.request;
    let evaluation = &plan.evaluation;
    evaluation.rows >= FEWEST_ROWS
        && evaluation.error.is_none()
        && evaluation.conflicts.overwritten == 0
        && request.batch_rows.is_none()
        && request.resolver.is_empty()
}

impl PreviewCache {
    fn replace(&self, next: Option<(String, Sender<JobHandover>)>) -> Option<(String, Sender<JobHandover>)> {
        std::mem::replace(&mut self.0.lock().expect("a job panicked"), next)
    }

    /// Runs the job where its plan is cached. `None` if it is not, and nothing was done.
    pub fn run(&self, job: &Job, cancel: &CancellationToken) -> Option<Job> {
        let (_, waiting) = self.replace(None).filter(|(plan, _)| Some(plan) == job.plan.as_ref())?;
        let (reply, replies) = mpsc::channel();
        waiting.send((job.clone(), cancel.clone(), reply)).ok()?;
        // The job comes back once when it is taken up, and again when it has ended.
        replies.recv().ok()?;
        Some(replies.recv().expect("the job's thread panicked"))
    }
}

impl UndoService {
    /// Evaluates an undo on a thread of its own, and returns the plan with the evaluation in it.
    pub fn evaluate_apart(
        self: &Arc<Self>,
        mut plan: Plan,
        spec: UndoSpec,
        cancel: &CancellationToken,
    ) -> Result<Plan> {
        self.preview_cache.replace(None);
        let undos = self.clone();
        let own = CancellationToken::new();
        let (reply, replies) = mpsc::channel();
        let _link = forward(cancel, &own);
        let thread = std::thread::spawn(move || {
            let undo = match undos.evaluate_plan(&mut plan, &spec, &own) {
                Ok(Some(mut undo)) if is_worth_keeping(&plan) => undo.prepare_to_wait().is_ok().then_some(undo),
                Ok(_) => None,
                Err(error) => return drop(reply.send(Err(error))),
            };
            let (waiting, handovers) = mpsc::channel();
            undo.is_some().then(|| undos.preview_cache.replace(Some((plan.id.clone(), waiting))));
            _ = reply.send(Ok(plan));
            undo.into_iter().for_each(|undo| undos.await_job(undo, &handovers, &own));
        });
        replies.recv().unwrap_or_else(|_| std::panic::resume_unwind(thread.join().expect_err("it always replies")))
    }

    fn await_job(&self, undo: UndoSession, handovers: &mpsc::Receiver<JobHandover>, own: &CancellationToken) {
        let started = Instant::now();
        while started.elapsed() < KEPT_FOR && !self.source.is_stopped() && !own.is_cancelled() && undo.is_current() {
            match handovers.recv_timeout(POLL) {
                Ok((job, cancel, reply)) => {
                    let _link = forward(&cancel, own);
                    _ = reply.send(job.clone());
                    return drop(reply.send(Run::new(self, job, cancel, false).starting_from(undo).run()));
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}
