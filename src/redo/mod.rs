//! Rolls a copy forward: once, as a plan and its jobs, or without end, for a follower.
//!
//! Always: the target commits only between source transactions, with its position in the same commit. The ledger of
//! what it was spared is on our disk before that commit names it, so after any crash the target itself says where it is.

mod bindings;
mod commands;
mod documents;
mod doubts;
mod erasing;
mod erasure_sql;
pub mod followers;
mod forgiving;
mod job;
mod mapped;
mod missing;
pub mod peer;
pub mod plan;
pub mod points;
mod records;
mod reloading;
mod replay;
mod rows;
mod samples;
mod set_aside;
mod start;
mod summary;
pub mod target;

use std::path::PathBuf;
use std::sync::Arc;

use crate::capture::Capture;
use crate::jobs::{Jobs, Plans, Targets};
use points::Points;

pub use bindings::{Bindings, TableBinder};
pub use documents::{AsideChange, AsideChoice, AsideOutcome, RedoOptions};
pub use forgiving::EqualTables;
pub use records::{Progress, TargetRecords};
pub use samples::Samples;
pub use set_aside::SetAsideChanges;

/// What the redos and followers of one database share.
pub struct RedoService {
    pub capture: Arc<Capture>,
    pub scratch: PathBuf,
    pub plans: Arc<Plans>,
    pub jobs: Arc<Jobs>,
    pub targets: Arc<Targets>,
    pub points: Arc<Points>,
    pub records: TargetRecords,
    pub samples: Samples,
    pub group: peer::Group,
}
