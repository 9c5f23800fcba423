//! Storage for more rows than fit in memory: a file behind a page cache, and over that a hash table, a row
//! store, and a way to group.

mod groups;
mod hash_file;
mod pages;
mod store;

pub use groups::Groups;
pub use hash_file::HashFile;
pub use store::{RowId, Store};
