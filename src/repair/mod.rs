//! The words that every kind of repair shares: conflicts and their policies, the shape that a table should have, and
//! what is to become of one row.

mod aside_reason;
mod conflict;
pub mod delta;
mod event_classes;
mod map_file;
mod row_repair;
mod shape;
pub mod unknown;

pub use aside_reason::{Misfit, Reason};
pub use conflict::{Conflict, ConflictKind, Policy, Settled};
pub use delta::supports_delta;
pub use event_classes::{Role, Roles};
pub use map_file::{MapFile, TableMap, bad_map};
pub use row_repair::{Clue, Link, Verdict};
pub use shape::{Following, Placement, Shape, digest};
pub use unknown::{BLANK, UNSEEN, exact, is_stand_in};
