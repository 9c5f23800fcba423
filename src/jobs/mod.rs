//! Plans and jobs as they are stored, listed and tracked, whatever their kind.

mod documents;
mod idempotency;
mod listing;
mod plans;
mod redo_documents;
mod request;
mod store;
mod targets;
mod tracker;
mod transactions;
mod values;

pub use documents::{
    Approval, Carried, Cause, ConflictGroup, Conflicts, Evaluation, Irreversible, Job, JobKind, JobState, Plan,
    PlanKind, PlanRequest, PolicyEffect, Renumbered, Repair, RowConflict, SchemaWork, SelectedWork, TableRepairs,
    Values, WriterWait, groups, map_or_toml,
};
pub use idempotency::IdempotencyKeys;
pub use listing::{Listing, Page, bad_cursor};
pub use plans::{Plans, refusal, take_turn};
pub use redo_documents::{AsideGroup, Ddl, RedoWork, SetAside, SetAsideUnit};
pub use store::DocumentStore;
pub use targets::{Targets, check_name};
pub use tracker::Jobs;
pub use transactions::{LISTED_XIDS, Transactions};
pub use values::{chosen, shorten, values};
