//! The journal read forwards, for a database that holds an earlier state of the source and lacks some of the work.
//!
//! `position` says what such a target holds and `ledger` what it was spared. From those, `naming` tells what each
//! object is called there and `binding` where each cell goes. `fold` turns a run of transactions into one write for
//! each row, which [`crate::apply`] runs as it does for an undo. Nothing here talks to a server.

mod binding;
mod coverage;
mod diverged;
pub mod fold;
mod later_copy;
mod ledger;
mod map;
mod naming;
mod omitted;
mod position;
mod row;
mod schema_command;
mod target_objects;
mod unlogged;

pub use binding::{Binding, Computed, Feed, Route, TargetTable};
pub use coverage::{Coverage, Extent, check_coverage};
pub use diverged::{DivergedRows, shapes_since};
pub use later_copy::LaterCopy;
pub use ledger::Ledger;
pub use map::Mapping;
pub use naming::{FollowerScope, Naming, Path};
pub use omitted::{LeftOutWork, check_not_held};
pub use position::Position;
pub use row::{Call, Disposition, Row};
pub use schema_command::Command;
pub use target_objects::Search;
pub use unlogged::UnloggedTime;
