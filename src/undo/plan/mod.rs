//! From the selected events to one net repair for each row, with its conflicts.
//!
//! Nothing here talks to a server. What only a server can answer is asked through [`Copies`], or comes back later as an
//! obstacle on a row. Memory does not grow with the number of rows: they spill to disk.

mod coverage;
mod culprits;
mod duplicates;
mod fold;
mod lineage;
mod loss;
mod renumber;
mod row;

pub use coverage::{check_gaps, exposed_tables, require_start, unseen_changes};
pub use culprits::find_culprits;
pub use duplicates::Copies;
pub use fold::{Fold, Followed};
pub use lineage::Lineage;
pub use row::{Row, Rules};
