//! Fingerprints of a database, and their differences. Nothing here reads the journal: it is the undo's judge.

mod merge;
mod rows;
mod schema;

pub use merge::Stage;
pub use rows::Rows;
pub use schema::Schema;
