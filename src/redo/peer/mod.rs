//! Two-way following: what a follower does differently when its target is written too.
//!
//! The two followers take `turns`. Each folds its own side's changes by key, and `reconcile` compares the result with the
//! target's rows and settles collisions. `crossing` handles writes that pass the other side's schema changes.

mod crossing;
pub mod paired;
pub mod plan;
mod reconcile;
pub mod sequences;
mod turns;

pub use reconcile::Reconciled;
pub use turns::{Pairing, Reverse, TwoWay};
