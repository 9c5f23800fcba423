//! Finds the schema changes between two states of a database.

mod by_name;
mod commands;
mod description;

pub use by_name::Renumbering;
pub use commands::{Rewrite, changed_units, commands, refreshes};
pub use description::Description;
