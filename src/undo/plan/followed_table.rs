//! A table whose rows an undo follows, and the hash by which it finds each again.

use std::sync::Arc;

use roaring::RoaringBitmap;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::row::RowFate;
use crate::model::{EventId, Image, Oid};
use crate::repair::{RowIdentity, TableShape};

pub struct FollowedTable {
    pub shape: Arc<TableShape>,
    pub following: RowIdentity,
    /// Its first selected event, if it has one.
    pub selected: Option<EventId>,
    /// The rows that a TRUNCATE would remove.
    pub rows: RoaringBitmap,
    /// The selection truncated or dropped it.
    pub emptied: bool,
}

/// Keeps the keys of different tables, and of live and deleted rows, apart in one hash table. The fate goes in the low
/// bits, so that a row stays at its place in memory.
pub fn salted(hash: u128, table: Oid, fate: RowFate) -> u128 {
    hash ^ xxh3_128(&table.to_le_bytes()) ^ (fate as u128) << 1
}

impl FollowedTable {
    pub fn new(shape: &Arc<TableShape>, following: RowIdentity) -> Self {
        Self { shape: shape.clone(), following, selected: None, rows: RoaringBitmap::new(), emptied: false }
    }

    pub fn key(&self, image: &Image, fate: RowFate) -> u128 {
        let hash = match self.following {
            RowIdentity::Key => self.shape.key.iter().fold(0, |hash: u128, column| {
                xxh3_128_with_seed(image[*column].as_deref().unwrap_or_default(), hash as u64) ^ hash.rotate_left(64)
            }),
            RowIdentity::DeferrableKey | RowIdentity::Image => self.shape.digest(image),
        };
        salted(hash, self.shape.oid, fate)
    }
}
