//! Reduces a transaction's row changes to one for each row, in bounded memory.
//!
//! A row is followed by its whole image, so it needs no key. With one, an insert also continues the deleted row that had it.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::{EventId, Image};
use crate::repair::digest;
use crate::spill::{RowId, Store};

/// The store is made anew once it has held so many changes. Making one for each transaction would be slow.
const STORE_ROWS: RowId = 50_000;
const DELETED: u128 = 1 << 100;

#[derive(Default, Serialize, Deserialize)]
pub struct NetChange {
    /// Of the row's last change, with whatever the caller needs to know of that.
    pub id: EventId,
    pub tag: usize,
    pub before: Option<Image>,
    pub after: Option<Image>,
}

pub struct NetChanges {
    scratch: PathBuf,
    store: Store<NetChange>,
    /// The rows up to this one have been drained.
    drained: RowId,
}

impl NetChanges {
    pub fn new(scratch: &Path) -> Self {
        Self { scratch: scratch.into(), store: Store::new(scratch), drained: 0 }
    }

    /// Takes the latest change under a key out of the store.
    fn claim(&mut self, key: u128) -> Result<Option<NetChange>> {
        let Some((id, _)) = self.store.ends(key)? else { return Ok(None) };
        self.store.pop(key)?;
        let earlier = self.store.load(id)?;
        self.store.save(id, &NetChange::default()).map(|()| Some(earlier))
    }

    /// The images of one `table` must have the same columns until the next drain. `key` may be empty.
    pub fn add(&mut self, table: u64, key: &[usize], mut change: NetChange) -> Result<()> {
        let salt = xxhash_rust::xxh3::xxh3_128([table, self.drained.into()].map(u64::to_le_bytes).as_flattened());
        let deleted =
            |image: &Image| (!key.is_empty()).then(|| digest(key.iter().map(|at| &image[*at])) ^ salt ^ DELETED);
        let sought =
            change.before.as_ref().map(|image| digest(image) ^ salt).or_else(|| deleted(change.after.as_ref()?));
        if let Some(earlier) = sought.map(|sought| self.claim(sought)).transpose()?.flatten() {
            change.before = earlier.before;
        }
        let place =
            change.after.as_ref().map(|image| digest(image) ^ salt).or_else(|| deleted(change.before.as_ref()?));
        let id = self.store.allocate();
        self.store.save(id, &change)?;
        place.map(|place| self.store.push(place, id)).transpose().map(drop)
    }

    /// Visits the rows in the order of their last changes. One that came and went is left out.
    pub fn drain(&mut self, mut visit: impl FnMut(NetChange) -> Result<()>) -> Result<()> {
        for id in self.drained + 1..=self.store.len {
            let change = self.store.load(id)?;
            if change.before.is_some() || change.after.is_some() {
                visit(change)?;
            }
        }
        self.drained = self.store.len;
        if self.drained > STORE_ROWS {
            *self = Self::new(&self.scratch);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_ends_with_its_first_and_last_image() {
        let image =
            |text: &'static str| (!text.is_empty()).then(|| text.split(' ').map(|v| Some(v.into())).collect::<Image>());
        let mut net = NetChanges::new(&std::env::temp_dir());
        let mut reduce =
            |key: &[usize], steps: &[(&'static str, &'static str)], wanted: &[(&'static str, &'static str)]| {
                for (before, after) in steps {
                    net.add(1, key, NetChange { before: image(before), after: image(after), ..NetChange::default() })
                        .unwrap();
                }
                let mut got = Vec::new();
                let keep = |change: NetChange| {
                    got.push((change.before, change.after));
                    Ok(())
                };
                net.drain(keep).unwrap();
                assert_eq!(got, wanted.iter().map(|(before, after)| (image(before), image(after))).collect::<Vec<_>>());
            };
        reduce(&[0], &[("", "1 a"), ("1 a", "2 b"), ("", "3 c"), ("3 c", "")], &[("", "2 b")]);
        reduce(
            &[0],
            &[("2 b", "2 c"), ("2 c", ""), ("", "2 d"), ("4 a", "5 a"), ("5 a", "")],
            &[("2 b", "2 d"), ("4 a", "")],
        );
        reduce(&[], &[("a", "b"), ("a", "b"), ("b", "c")], &[("a", "b"), ("a", "c")]);
    }
}
