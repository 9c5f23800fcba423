//! From a base backup and its WAL to servers that hold the database as it was at chosen commits.
//!
//! The backup and the archive are only read. A scratch server has its own copy of every file that it can reach, a
//! configuration of ours, and only a socket in a private directory.

mod base;
mod files;
mod pgbackrest;
mod recovery;
mod server;

pub use base::{BaseBackup, Label};
pub use files::LeftOut;
pub use pgbackrest::Repository;
pub use recovery::{Recovery, find_server};
pub use server::{Server, Target};
