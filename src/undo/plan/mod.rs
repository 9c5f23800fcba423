//! From the selected events to one net repair for each row, with its conflicts.
//!
//! Nothing here talks to a server. What only a server can answer is asked through [`RowCounter`], or comes back later as an
//! obstacle on a row. Memory does not grow with the number of rows: they spill to disk.

mod coverage;
mod dropped_tables;
mod duplicates;
mod fold;
mod followed_table;
mod keyless;
mod later_changes;
mod later_data;
mod later_state;
mod loss;
mod moved_keys;
mod moved_rows;
mod options;
mod parent_history;
mod redirections;
mod relevance;
mod renumber;
mod row;

pub use coverage::{check_excluded_partitions, check_gaps, exposed_tables, require_start};
pub use duplicates::RowCounter;
pub use fold::UndoFold;
pub use followed_table::FollowedTable;
pub use later_changes::find_later_changes;
pub use options::ConflictOptions;
pub use parent_history::ParentHistory;
pub use row::Row;

#[cfg(test)]
mod tests;
