//! A set of journal events, some of them only in part.

use std::collections::BTreeMap;

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::EventId;

/// Whole events, and single cells of updates. A cell is named by its column's `attnum` in the top partitioned table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ChangeSet {
    whole: Ids,
    cells: BTreeMap<i16, Ids>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
struct Ids(RoaringTreemap);

impl From<Ids> for String {
    fn from(ids: Ids) -> Self {
        let mut bytes = Vec::new();
        ids.0.serialize_into(&mut bytes).expect("writing to a Vec cannot fail");
        hex::encode(bytes)
    }
}

impl TryFrom<String> for Ids {
    type Error = std::io::Error;

    fn try_from(text: String) -> std::io::Result<Self> {
        RoaringTreemap::deserialize_from(hex::decode(text).map_err(std::io::Error::other)?.as_slice()).map(Self)
    }
}

/// The shortest range that has them all.
pub fn enclosing(ids: &RoaringTreemap) -> std::ops::Range<EventId> {
    ids.min().unwrap_or(0)..ids.max().map_or(0, |last| last + 1)
}

pub fn any_within(ids: &RoaringTreemap, range: &std::ops::Range<EventId>) -> bool {
    let mut from_start = ids.iter();
    from_start.advance_to(range.start);
    from_start.next().is_some_and(|id| id < range.end)
}

impl ChangeSet {
    pub fn insert(&mut self, id: EventId) {
        self.whole.0.insert(id);
    }

    pub fn insert_range(&mut self, ids: std::ops::Range<EventId>) {
        self.whole.0.insert_range(ids);
    }

    pub fn insert_cell(&mut self, id: EventId, column: i16) {
        self.cells.entry(column).or_default().0.insert(id);
    }

    pub fn has(&self, id: EventId) -> bool {
        self.whole.0.contains(id)
    }

    pub fn has_cell(&self, id: EventId, column: i16) -> bool {
        self.has(id) || self.cells.get(&column).is_some_and(|ids| ids.0.contains(id))
    }

    /// Whether the event is in the set, whole or in part.
    pub fn touches(&self, id: EventId) -> bool {
        self.has(id) || self.cells.values().any(|ids| ids.0.contains(id))
    }

    pub fn is_empty(&self) -> bool {
        self.whole.0.is_empty() && self.cells.values().all(|ids| ids.0.is_empty())
    }

    /// Every event that is in the set, whole or in part.
    pub fn ids(&self) -> RoaringTreemap {
        self.cells.values().fold(self.whole.0.clone(), |all, ids| all | &ids.0)
    }

    pub fn extend(&mut self, other: &Self) {
        self.whole.0 |= &other.whole.0;
        for (column, ids) in other.cells.iter().filter(|(_, ids)| !ids.0.is_empty()) {
            self.cells.entry(*column).or_default().0 |= &ids.0;
        }
    }

    /// A whole event stays when `other` holds only cells of it: the set does not know which other cells it has.
    pub fn remove(&mut self, other: &Self) {
        self.whole.0 -= &other.whole.0;
        for (column, ids) in &mut self.cells {
            ids.0 -= &other.whole.0;
            if let Some(others) = other.cells.get(column) {
                ids.0 -= &others.0;
            }
        }
    }

    pub fn restricted_to(&self, ids: &RoaringTreemap) -> Self {
        let cells = self.cells.iter().map(|(column, own)| (*column, Ids(&own.0 & ids))).collect();
        Self { whole: Ids(&self.whole.0 & ids), cells }
    }
}
