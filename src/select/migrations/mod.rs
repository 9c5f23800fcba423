//! Finds migrations, and the deploys that applied them, through the rows that tools write in their version tables.
//!
//! The journal knows the backend only of a transaction that ran DDL. So commands are grouped by their backend, and a
//! transaction that changed only rows is judged by its shape: one that the application never makes is *unclear*.

mod choice;
mod deploys;
mod earlier;
mod records;
mod shapes;
mod tools;
mod work;

pub use choice::{choose, out_of_order, recorded_within};
pub use deploys::Deploys;
pub use records::Migration;
pub use tools::{is_bookkeeping, lock_tables, version_tables};
pub use work::Work;
