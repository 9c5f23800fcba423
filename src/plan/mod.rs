//! From a selection to one net repair for each row, with its conflicts.
//!
//! Nothing here talks to a server. What only a server can answer is asked through [`Predicates`] and [`Copies`],
//! or comes back later as an obstacle on a row. Memory does not grow with the number of rows: they spill to disk.

mod census;
mod conflict;
mod coverage;
mod culprits;
mod delta;
mod filter;
mod fold;
mod lineage;
mod roles;
mod row;
mod scan;
mod selected;
mod selection;
mod shape;
mod spill;
mod steps;
mod store;

pub use census::Copies;
pub use conflict::{Conflict, ConflictKind, Policy, Settled};
pub use coverage::{check_gaps, exposed_tables};
pub use culprits::{Clue, find_culprits};
pub use delta::supports_delta;
pub use filter::{Selector, resolve_columns, resolve_tables};
pub use fold::Fold;
pub use lineage::{Lineage, Link};
pub use roles::Roles;
pub use row::{Row, Rules, Verdict};
pub use scan::{Detail, Hit, Predicates};
pub use selected::Selected;
pub use selection::{Selection, one_or_many};
pub use shape::{Shape, Shapes, digest};
pub use steps::Item;
pub use store::RowId;
