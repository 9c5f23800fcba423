//! The part of two-way following that talks to no server.

mod collision;
mod crossing;
mod fold;
pub mod writes;

pub use collision::{Clash, CollisionPolicies, Collisions, Sides, Winner, Winners};
pub use writes::{PeerWrites, RowKey};
