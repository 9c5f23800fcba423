//! Storage for more rows than fit in memory: a file behind a page cache, and a hash table and a row store over that.

mod hash_file;
mod pages;
mod store;

pub use hash_file::HashFile;
pub use store::{RowId, Store};
