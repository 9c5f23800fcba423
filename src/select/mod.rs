//! From the flags of a selection to a set of journal events.
//!
//! `selection` is what the operator wrote, `filter` the same with its names resolved, `scan` the search, and `selected`
//! the result. Only a server can evaluate `--where`, so that is asked through [`Predicates`].

mod authors;
mod dependents;
mod filter;
mod groups;
mod migrations;
mod names;
mod relapses;
mod rules;
mod scan;
mod selected;
mod selection;
mod stop;
mod unseen;

pub use filter::{Filter, Selector, any_of};
pub use groups::{accepts_a_lapse, matches_nothing, require_matches};
pub use migrations::{
    Deploys, Migration, Work, is_bookkeeping, lock_tables, out_of_order, recorded_within, version_tables,
};
pub use names::{column_names, names_a_column, resolve_columns, resolve_tables, table_names};
pub use relapses::{Relapses, undo_name};
pub use rules::{Rules, ruled_columns};
pub use scan::{Detail, Hit, Images, Predicates};
pub use selected::{Condition, Selected, command};
pub use selection::{Selection, not_a_password, one_or_many};
pub use stop::Stop;

#[cfg(test)]
pub mod tests;
pub use unseen::Takes;
