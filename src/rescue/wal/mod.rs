//! Reads PostgreSQL's physical WAL: which transactions committed, what they wrote, and where each row went.
//!
//! It reads no values. Those come from servers that have replayed it. The records used here have the same layout from
//! version 14 to 18, on little-endian machines with an alignment of 8.

mod archive;
mod reader;
mod records;
mod timelines;
mod trail;
mod transactions;

pub use archive::{Archive, Supply};
pub use reader::Reader;
pub use timelines::Timelines;
pub use trail::{Trail, Trails, with_steady_keys};
pub use transactions::{Committed, Scan};
