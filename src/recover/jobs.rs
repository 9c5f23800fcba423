//! Starts, tracks and cancels jobs. A job is on disk before it starts, and again when it ends.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard};

use chrono::Utc;
use tokio_util::sync::CancellationToken;

use super::Recovery;
use super::documents::*;
use super::listing::{Listing, Page};
use super::run::Run;
use super::shelf::Shelf;
use crate::error::{Error, Kind, Result};

/// Each has a thread, most of them only waiting for their turn.
const UNFINISHED_LIMIT: usize = 64;

struct Live {
    job: Job,
    cancel: CancellationToken,
    ended: CancellationToken,
}

#[derive(Default)]
struct Known {
    live: HashMap<String, Live>,
    /// For each plan, the execute job that is running or has committed.
    executions: HashMap<String, String>,
}

pub struct Jobs {
    pub shelf: Shelf,
    known: Mutex<Known>,
}

impl Known {
    fn track(&mut self, job: &Job) {
        if let Some(plan) = job.plan.as_ref().filter(|_| job.kind == JobKind::Execute) {
            // A redo that stopped part way goes on when its plan is executed again.
            let stopped = job.judgement.redo.is_some() && job.judgement.error.is_some();
            if job.state == JobState::Running || job.committed && !stopped {
                self.executions.insert(plan.clone(), job.id.clone());
            } else if self.executions.get(plan) == Some(&job.id) {
                self.executions.remove(plan);
            }
        }
        if job.state == JobState::Running {
            let (cancel, ended) = Default::default();
            self.live.insert(job.id.clone(), Live { job: job.clone(), cancel, ended });
        } else if let Some(live) = self.live.remove(&job.id) {
            live.ended.cancel();
        }
    }
}

impl Jobs {
    pub fn open(shelf: Shelf) -> Result<Self> {
        let mut known = Known::default();
        for id in shelf.ids(None)? {
            known.track(&shelf.load(&id, "json")?);
        }
        Ok(Self { shelf, known: Mutex::new(known) })
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().expect("a job panicked")
    }

    pub fn running_plans(&self) -> Vec<String> {
        self.known().live.values().filter_map(|live| live.job.plan.clone()).collect()
    }

    /// Whether its execution is under way or has committed.
    pub fn has_executed(&self, plan: &str) -> bool {
        self.known().executions.contains_key(plan)
    }

    /// Shows a running job's progress.
    pub fn publish(&self, job: &Job) {
        if let Some(live) = self.known().live.get_mut(&job.id) {
            live.job = job.clone();
        }
    }

    fn end(&self, job: &Job) {
        tracing::info!("job {} ({:?}) ended: {:?}", job.id, job.kind, job.outcome.unwrap_or_default());
        let saved = self.shelf.remove(&job.id, &["password"]).and_then(|()| self.shelf.save(&job.id, "json", job));
        match saved {
            Ok(()) => self.known().track(job),
            // It stays in memory, and after a restart its marks tell the outcome again.
            Err(error) => {
                tracing::error!("job {} cannot be recorded: {error}", job.id);
                self.publish(job);
                self.known().live.get(&job.id).inspect(|live| live.ended.cancel());
            }
        }
    }
}

impl Recovery {
    pub fn job(&self, id: &str) -> Result<Job> {
        let live = self.jobs.known().live.get(id).map(|live| live.job.clone());
        live.map_or_else(|| self.jobs.shelf.load(id, "json"), Ok)
    }

    pub fn jobs(&self, cursor: Option<&str>, limit: usize) -> Result<Page<Job>> {
        Page::of_ids(self.jobs.shelf.ids(cursor)?, limit, |id| self.job(id))
    }

    pub fn job_conflicts(&self, id: &str, cursor: Option<&str>, limit: usize) -> Result<Page<RowConflict>> {
        Listing::page(&self.jobs.shelf.file(&self.job(id)?.id, "conflicts")?, cursor, limit)
    }

    pub async fn job_ended(&self, id: &str) {
        let ended = self.jobs.known().live.get(id).map(|live| live.ended.clone());
        if let Some(ended) = ended {
            ended.cancelled().await;
        }
    }

    /// Asks the job to stop. A commit that has begun still goes through.
    pub fn cancel(&self, id: &str) -> Result<Job> {
        if let Some(live) = self.jobs.known().live.get(id) {
            // So that a restart does not resume it.
            self.jobs.shelf.save(id, "cancelled", &true)?;
            live.cancel.cancel();
        }
        self.job(id)
    }

    pub fn start_preview(self: &Arc<Self>, request: PlanRequest) -> Result<Job> {
        let job = self.admit(&mut self.jobs.known(), JobKind::Preview, None)?;
        self.spawn(job.clone(), move |recovery, mut job, cancel| {
            match recovery.preview(request, &cancel) {
                Ok(plan) => {
                    let refused = plan.judgement.error.is_some().then_some(Kind::Refused);
                    job.plan = Some(plan.id);
                    job.finish(plan.judgement, refused);
                }
                Err(error) => job.finish(Judgement::of_error(error.clone()), Some(error.kind)),
            }
            job
        });
        Ok(job)
    }

    /// Executing a plan again returns the job that is running or has committed.
    pub fn start_run(self: &Arc<Self>, plan: &str, kind: JobKind) -> Result<Job> {
        let plan = self.plan(plan)?.id;
        let mut known = self.jobs.known();
        if let Some(earlier) = known.executions.get(&plan).filter(|_| kind == JobKind::Execute).cloned() {
            drop(known);
            return self.job(&earlier);
        }
        let password = self.targets.held(&plan).filter(|_| kind == JobKind::Execute);
        let job = self.admit(&mut known, kind, Some(plan))?;
        drop(known);
        if let Some(Err(error)) = password.map(|url| self.jobs.shelf.save(&job.id, "password", &url)) {
            tracing::warn!("job {} could not go on after a restart: {error}", job.id);
        }
        self.spawn(job.clone(), |recovery, job, cancel| recovery.run(job, cancel, false));
        Ok(job)
    }

    fn run(self: &Arc<Self>, job: Job, cancel: CancellationToken, resumed: bool) -> Job {
        match self.plan(job.plan.as_deref().unwrap_or_default()).map(|plan| plan.request.kind) {
            Ok(PlanKind::Redo) => super::redo::run(self, job, cancel),
            Ok(PlanKind::Repair) => super::compare::run(self, job, cancel),
            _ => self.standby.run(&job, &cancel).unwrap_or_else(|| Run::new(self, job, cancel, resumed).run()),
        }
    }

    pub(super) fn resume_jobs(self: &Arc<Self>) {
        let unfinished: Vec<_> =
            self.jobs.known().live.values().map(|live| (live.job.clone(), live.cancel.clone())).collect();
        for (mut job, cancel) in unfinished {
            if self.jobs.shelf.load(&job.id, "cancelled").unwrap_or(false) {
                cancel.cancel();
            }
            if let (Some(plan), Ok(url)) = (&job.plan, self.jobs.shelf.load::<String>(&job.id, "password")) {
                _ = self.targets.hold_password(plan, &url);
            }
            if job.kind == JobKind::Execute {
                self.spawn(job, |recovery, job, cancel| recovery.run(job, cancel, true));
            } else {
                let error = Error::failed("interrupted", "`serve` stopped during the job")
                    .detail("nothing was changed")
                    .hint("run it again");
                job.finish(Judgement::of_error(error), Some(Kind::Failed));
                self.jobs.end(&job);
            }
        }
    }

    fn admit(&self, known: &mut Known, kind: JobKind, plan: Option<String>) -> Result<Job> {
        if known.live.len() >= UNFINISHED_LIMIT {
            return Err(Error::new(
                Kind::Unavailable,
                "too_many_jobs",
                format!("{UNFINISHED_LIMIT} jobs are unfinished"),
            )
            .hint("wait for some, or cancel them"));
        }
        let job = Job {
            id: self.jobs.shelf.new_id(),
            kind,
            plan,
            state: JobState::Running,
            outcome: None,
            committed: false,
            transactions: Transactions::default(),
            created_at: Utc::now(),
            finished_at: None,
            progress: Progress { phase: "judging".into(), ..Progress::default() },
            judgement: Judgement::default(),
        };
        self.jobs.shelf.save(&job.id, "json", &job)?;
        known.track(&job);
        Ok(job)
    }

    fn spawn(
        self: &Arc<Self>,
        job: Job,
        work: impl FnOnce(&Arc<Self>, Job, CancellationToken) -> Job + Send + 'static,
    ) {
        let (recovery, cancel) = (self.clone(), self.jobs.known().live[&job.id].cancel.clone());
        std::thread::spawn(move || {
            let ended = catch_unwind(AssertUnwindSafe(|| work(&recovery, job.clone(), cancel))).unwrap_or_else(|_| {
                let mut job = recovery.job(&job.id).unwrap_or(job);
                let error = Error::failed("internal", "the job stopped on a fault in walback")
                    .hint("report it with the log of `serve`; `walback log` shows what it committed");
                job.finish(Judgement::of_error(error), Some(Kind::Failed));
                job
            });
            recovery.jobs.end(&ended);
        });
    }
}
