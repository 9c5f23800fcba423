//! The operations: previews, dry runs and undos, with their stored plans and jobs.
//!
//! An undo is judged twice. `judge` works under a snapshot and takes no row lock; a preview ends there. `commit`
//! then locks the rows, carries the same judgement on over whatever was written meanwhile, and writes.

mod batches;
mod commit;
mod documents;
mod jobs;
mod judge;
mod listing;
mod obstacles;
mod online;
mod options;
mod preview;
mod report;
mod reshape;
mod run;
mod schema_report;
mod shelf;
mod watch;

use std::{path::PathBuf, sync::Arc};

pub use documents::*;
pub use listing::{Page, bad_cursor};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use crate::capture::Capture;
use crate::error::{Error, Result};
use crate::journal::DataDir;
use crate::postgres::runtime;

/// Each holds up to about 100 MiB.
const PREVIEWS_AT_ONCE: usize = 2;

pub struct Recovery {
    pub capture: Arc<Capture>,
    scratch: PathBuf,
    plans: shelf::Shelf,
    jobs: jobs::Jobs,
    previews: Semaphore,
    /// One run at a time, so that each sees the marks of all before it.
    runs: Semaphore,
}

impl Recovery {
    /// Also takes up the jobs that were running when the process last ended.
    pub fn open(dir: &DataDir, capture: Arc<Capture>) -> Result<Arc<Self>> {
        let recovery = Arc::new(Self {
            capture,
            scratch: dir.subdirectory("scratch")?,
            plans: shelf::Shelf::open(dir.subdirectory("plans")?, "plan")?,
            jobs: jobs::Jobs::open(shelf::Shelf::open(dir.subdirectory("jobs")?, "job")?)?,
            previews: Semaphore::new(PREVIEWS_AT_ONCE),
            runs: Semaphore::new(1),
        });
        recovery.resume_jobs();
        Ok(recovery)
    }
}

fn enter<'a>(gate: &'a Semaphore, cancel: &CancellationToken) -> Result<SemaphorePermit<'a>> {
    runtime().block_on(cancel.run_until_cancelled(gate.acquire())).and_then(Result::ok).ok_or_else(Error::cancelled)
}
