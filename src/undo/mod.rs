//! Takes bad work back in the live database.
//!
//! An undo is evaluated twice. `evaluate` works under a snapshot and takes no row lock; a preview ends there. `commit`
//! then locks the rows, carries the same evaluation on over whatever was written meanwhile, and writes. `run` makes
//! that a job which survives a crash, and `preview_cache` keeps a large preview's evaluation for its run.

mod approved;
mod batches;
mod carried;
mod carrying;
mod commit;
mod conditions;
mod evaluate;
mod obstacles;
mod online;
mod options;
mod plan;
mod preview;
mod preview_cache;
mod prove;
mod refresh;
mod remedy;
mod report;
mod rights;
mod rules;
mod run;
mod saving;
mod schema_plan;
mod schema_report;
mod selection;
mod source;
mod spec;
mod staging;
mod tally;
mod waiting;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::jobs::{Job, Jobs, Plans, Targets};
use preview_cache::PreviewCache;
pub use rules::StandingRules;
use run::Run;
pub use source::{FollowedRows, JournalSource};

/// What the undos of one database share.
pub struct UndoService {
    source: Arc<dyn JournalSource>,
    /// The data directory, which has the standing rules.
    dir: PathBuf,
    scratch: PathBuf,
    plans: Arc<Plans>,
    jobs: Arc<Jobs>,
    targets: Arc<Targets>,
    preview_cache: PreviewCache,
    /// One run at a time, so that each sees the marks of all before it.
    runs: Semaphore,
    /// Whether a preview lists all its repairs in a file.
    pub lists_repairs: bool,
}

impl UndoService {
    pub fn new(
        source: Arc<dyn JournalSource>,
        (dir, scratch): (PathBuf, PathBuf),
        plans: Arc<Plans>,
        jobs: Arc<Jobs>,
        targets: Arc<Targets>,
    ) -> Self {
        Self {
            source,
            dir,
            scratch,
            plans,
            jobs,
            targets,
            preview_cache: PreviewCache::default(),
            runs: Semaphore::new(1),
            lists_repairs: true,
        }
    }

    /// No undo runs for as long as the result lives.
    pub fn hold_runs(&self, cancel: &CancellationToken) -> crate::error::Result<tokio::sync::SemaphorePermit<'_>> {
        crate::jobs::take_turn(&self.runs, cancel)
    }

    pub fn run(&self, job: Job, cancel: CancellationToken, is_resumed: bool) -> Job {
        self.preview_cache.run(&job, &cancel).unwrap_or_else(|| Run::new(self, job, cancel, is_resumed).run())
    }
}
