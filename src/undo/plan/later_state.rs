//! What the fold knows so far of the later writes to what the plan drops.

use std::collections::BTreeMap;

use roaring::RoaringBitmap;

use crate::model::{ObjectId, Oid, Value, Xid};
use crate::rows::Unasked;
use crate::spill::HashFile;

/// Later writes to a table or a column that the plan drops.
#[derive(Default)]
pub struct DroppedWrites {
    pub rows: u64,
    /// The first few.
    pub xids: Vec<Xid>,
    /// Some are in no saved table.
    pub is_lost: bool,
}

#[derive(Default)]
pub struct LaterData {
    pub dropped_writes: BTreeMap<ObjectId, DroppedWrites>,
    /// The rows that got a value, for each column or table that later writes were carried to.
    pub carried: BTreeMap<ObjectId, RoaringBitmap>,
    /// The rows with an expression that a server has yet to evaluate.
    pub pending: RoaringBitmap,
    /// By the place of each carry, the rows in which it turns a later value into NULL, and may be meant to.
    pub nulled: BTreeMap<usize, RoaringBitmap>,
    /// Those in which it seems to do so only because another input is NULL.
    pub swallowed: BTreeMap<usize, RoaringBitmap>,
    /// For each saved table, the later deletes of rows that it never held.
    pub unsaved_deletes: BTreeMap<Oid, u64>,
}

/// What a later step means for the carries of its table.
#[derive(Default)]
pub struct Carrying {
    /// Each by its place among the plan's, with the column that it writes and the value if that is known.
    pub due: Vec<(usize, usize, Option<Value>)>,
    /// The dropped columns that it wrote, and that nothing carries.
    pub lost: Vec<ObjectId>,
}

impl Carrying {
    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.due.iter().map(|(_, column, _)| *column)
    }
}

pub struct ShadowRows {
    /// The original's row for each key that later work has written.
    pub keys: HashFile,
    pub defaults: BTreeMap<ObjectId, Unasked>,
}

impl ShadowRows {
    pub fn new(scratch: &std::path::Path) -> Self {
        Self { keys: HashFile::new(scratch.into(), 4 << 20), defaults: BTreeMap::new() }
    }
}
