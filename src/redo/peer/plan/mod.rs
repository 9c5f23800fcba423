//! The part of two-way following that talks to no server.

mod collision;
mod crossing;
mod fold;
pub mod writes;

pub use collision::{Clash, Collisions, Settling, Sides, Winner, Winners};
pub use writes::{Rivals, RowKey};
