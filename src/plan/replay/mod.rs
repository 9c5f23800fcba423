//! The journal read forwards, for a database that holds an earlier state of the source and lacks some of the work.
//!
//! `position` says what such a target holds and `ledger` what it was spared. From those, `naming` tells what each
//! object is called there and `binding` where each cell goes. `fold` turns a run of transactions into one write for
//! each row, which [`crate::apply`] runs as it does for an undo. Nothing here talks to a server.

mod binding;
mod collision;
mod coverage;
mod fold;
mod later_copy;
mod ledger;
mod map;
mod naming;
mod omitted;
mod position;
pub mod rivals;
mod row;
mod strays;

pub use binding::{Binding, Computed, Feed, Landing, Route};
pub use collision::{Clash, Collisions, Settling, Sides, Winner, Winners};
pub use coverage::check_coverage;
pub use fold::{Context, Fold, Ground, Mode};
pub use later_copy::LaterCopy;
pub use ledger::{Ledger, Misfit, Reason};
pub use map::{MapFile, Mapping, bad_map};
pub use naming::{Naming, Path, Reach};
pub use omitted::{Omitted, check_not_held};
pub use position::Position;
pub use row::Call;
pub use strays::{Strays, shapes_since};
