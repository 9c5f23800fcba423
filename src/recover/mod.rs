//! The operations: undos and redos with their stored plans and jobs, points, and followers.
//!
//! An undo is judged twice. `judge` works under a snapshot and takes no row lock; a preview ends there. `commit`
//! then locks the rows, carries the same judgement on over whatever was written meanwhile, and writes. `standby` keeps
//! a large preview's judgement for its run.

mod batches;
mod commit;
mod compare;
mod documents;
mod followers;
mod jobs;
mod judge;
mod listing;
mod obstacles;
mod online;
mod options;
mod points;
mod preview;
mod redo;
mod report;
mod reshape;
mod retention;
mod rights;
mod run;
mod schema_report;
mod shelf;
mod standby;
mod tally;
mod watch;

use std::collections::BTreeMap;
use std::{path::PathBuf, sync::Arc};

pub use compare::{CompareRequest, Comparison};
pub use documents::*;
pub use followers::{Follower, FollowerRequest, FollowerState, Skipped, Switchover};
pub use listing::{Page, bad_cursor};
pub use points::{LEASE, Point, PointKind, PointRequest, Restored};
pub use redo::{AsideChange, AsideChoice, AsideGroup, AsideOutcome, Ddl, Grain, RedoWork, SetAside, Stop, check_name};
pub use retention::{Limits, PurgeRequest, Purged, Retained};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio_util::sync::CancellationToken;

use crate::capture::Capture;
use crate::error::{Error, Result};
use crate::journal::DataDir;
use crate::postgres::runtime;

/// Each holds up to about 100 MiB.
const PREVIEWS_AT_ONCE: usize = 2;

/// How often the source's sequences are read while there is no follower.
const SAMPLE_SECONDS: u64 = 10;

pub struct Recovery {
    pub capture: Arc<Capture>,
    scratch: PathBuf,
    plans: shelf::Shelf,
    jobs: jobs::Jobs,
    points: points::Points,
    followers: followers::Followers,
    targets: redo::Targets,
    samples: redo::Samples,
    retention: retention::Retention,
    standby: standby::Standby,
    previews: Semaphore,
    /// One run at a time, so that each sees the marks of all before it.
    runs: Semaphore,
}

impl Recovery {
    /// Also takes up the jobs and followers that were running when the process last ended. Without `limits` nothing
    /// is discarded.
    pub fn open(
        dir: &DataDir,
        capture: Arc<Capture>,
        named_targets: BTreeMap<String, String>,
        limits: Option<Limits>,
    ) -> Result<Arc<Self>> {
        let recovery = Arc::new(Self {
            retention: retention::Retention::new(dir, &capture.journal.view(), limits.unwrap_or_default()),
            capture,
            scratch: dir.subdirectory("scratch")?,
            plans: shelf::Shelf::open(dir.subdirectory("plans")?, "plan")?,
            jobs: jobs::Jobs::open(shelf::Shelf::open(dir.subdirectory("jobs")?, "job")?)?,
            points: points::Points::open(dir.subdirectory("points")?)?,
            followers: followers::Followers::open(dir.subdirectory("followers")?)?,
            targets: redo::Targets::new(dir.subdirectory("targets")?, named_targets),
            samples: redo::Samples::open(dir.path().join("sequences.json")),
            standby: Default::default(),
            previews: Semaphore::new(PREVIEWS_AT_ONCE),
            runs: Semaphore::new(1),
        });
        recovery.resume_jobs();
        recovery.resume_followers();
        limits.inspect(|_| recovery.start_retention());
        let own = recovery.clone();
        crate::background::spawn("the reading of sequences", move || own.keep_house());
        Ok(recovery)
    }

    /// Where nameless files may go.
    pub fn scratch(&self) -> &std::path::Path {
        &self.scratch
    }

    fn keep_house(&self) {
        for second in (0_u64..).take_while(|_| !self.capture.is_stopped()) {
            if self.followers.any() || second % SAMPLE_SECONDS == 0 {
                // Capture reports a source that cannot be reached.
                _ = self.samples.take(&self.capture);
            }
            self.points.end_leases();
            std::thread::sleep(std::time::Duration::from_secs(1));
        }
    }
}

fn enter<'a>(gate: &'a Semaphore, cancel: &CancellationToken) -> Result<SemaphorePermit<'a>> {
    runtime().block_on(cancel.run_until_cancelled(gate.acquire())).and_then(Result::ok).ok_or_else(Error::cancelled)
}
