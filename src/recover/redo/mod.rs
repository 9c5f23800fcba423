//! Rolls a copy forward: once, as a plan and its jobs, or without end, for a follower.
//!
//! Always: the target commits only between source transactions, with its position in the same commit. The ledger of
//! what it was spared is on our disk before that commit names it, so after any crash the target itself says where it is.

mod bindings;
mod commands;
mod crossing;
mod documents;
mod job;
pub(super) mod missing;
mod pairing;
mod reconcile;
mod replay;
mod rows;
mod samples;
mod set_aside;
mod start;
mod survey;
mod targets;

pub(super) use bindings::{Binder, Bindings};
pub use documents::*;
pub(super) use job::{check_not_past, run};
pub(super) use pairing::Reverse;
pub(super) use replay::{Replay, Source, end_at};
pub(super) use samples::Samples;
pub(super) use start::{connect, locate};
pub(super) use targets::{Progress, Targets};
