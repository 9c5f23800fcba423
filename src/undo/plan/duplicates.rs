//! Counts the copies of a row that the selection never touched.
//!
//! In a table without a key, a later write to a row that exists twice may have hit the damaged copy or the other.
//! Had the selected work never run, it would have hit the other, so the fold must know whether there was one.
//! The journal cannot say; the number of live copies, less all that the journal has added since, can.

use std::{collections::BTreeMap, sync::Arc};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::Result;
use crate::journal::Entry;
use crate::model::{Image, Oid, Transaction};
use crate::repair::{RowIdentity, TableShape};
use crate::rows::{Item, Step, TableShapes};

/// Counts live rows, which only a server can.
pub trait RowCounter {
    /// How many rows have each digest, as of the transactions being folded.
    fn count(&mut self, shape: &TableShape, digests: &[u128]) -> Result<Vec<(u128, i64)>>;
}

#[derive(Default)]
pub struct DuplicateCounts {
    tables: BTreeMap<Oid, (Arc<TableShape>, FxHashMap<u128, i64>)>,
}

impl DuplicateCounts {
    /// Notes the images in a transaction whose identity may be in doubt.
    pub fn gather(
        &mut self,
        shapes: &TableShapes,
        entry: &Entry,
        wanted: impl Fn(&Step) -> bool,
        kept: impl Fn(&Step) -> bool,
    ) -> Result<()> {
        let mut produced = FxHashSet::default();
        for item in shapes.items(entry) {
            let Item::Step(step) = item? else { continue };
            let Some(before) = step.before.as_ref() else {
                continue;
            };
            if step.following == RowIdentity::Key || !wanted(&step) {
                continue;
            }
            let doubtful = if step.following == RowIdentity::Image {
                kept(&step).then(|| step.shape.digest(before))
            } else {
                let found = Some(step.shape.digest(before)).filter(|image| produced.contains(image));
                produced.extend(step.after.as_ref().map(|after| step.shape.digest(after)));
                found
            };
            if let Some(image) = doubtful {
                self.tables
                    .entry(step.shape.oid)
                    .or_insert_with(|| (step.shape.clone(), FxHashMap::default()))
                    .1
                    .insert(image, 0);
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.tables.is_empty()
    }

    pub fn concerns(&self, shapes: &TableShapes, txn: &Transaction) -> bool {
        txn.tables().any(|table| self.tables.contains_key(&shapes.root(table)))
    }

    /// Starts each count at minus the followed copies. With `only_contested`, drops a table that has none at all.
    pub fn discount(&mut self, only_contested: bool, mut followed: impl FnMut(Oid, u128) -> Result<i64>) -> Result<()> {
        for (table, (_, counts)) in &mut self.tables {
            for (image, count) in counts {
                *count = -followed(*table, *image)?;
            }
        }
        self.tables.retain(|_, (_, counts)| !only_contested || counts.values().any(|count| *count != 0));
        Ok(())
    }

    pub fn add_live(&mut self, copies: &mut dyn RowCounter) -> Result<()> {
        for (shape, counts) in self.tables.values_mut().filter(|(shape, _)| shape.live) {
            for (image, live) in copies.count(shape, &counts.keys().copied().collect::<Vec<_>>())? {
                counts.entry(image).and_modify(|count| *count += live);
            }
        }
        Ok(())
    }

    /// Counts a step that changed an unfollowed copy (`sign` 1), or winds one back (-1).
    pub fn count(&mut self, step: &Step, sign: i64) {
        self.adjust(step.shape.oid, &step.before, -sign);
        self.adjust(step.shape.oid, &step.after, sign);
    }

    pub fn adjust(&mut self, table: Oid, image: &Option<Image>, by: i64) {
        if let (Some((shape, counts)), Some(image)) = (self.tables.get_mut(&table), image) {
            counts.entry(shape.digest(image)).and_modify(|count| *count += by);
        }
    }

    pub fn truncate(&mut self, table: Oid) {
        self.tables
            .get_mut(&table)
            .into_iter()
            .flat_map(|(_, counts)| counts.values_mut())
            .for_each(|count| *count = 0);
    }

    pub fn spares(&self, table: Oid, image: &Image) -> i64 {
        self.tables
            .get(&table)
            .and_then(|(shape, counts)| counts.get(&shape.digest(image)))
            .map_or(0, |count| *count.max(&0))
    }

    pub fn has_spare(&self, table: Oid, image: &Image) -> bool {
        self.spares(table, image) > 0
    }
}
