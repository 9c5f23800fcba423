//! What the fold must find out before it can follow rows that no key tells apart.

use std::collections::BTreeSet;

use super::duplicates::RowCounter;
use super::fold::{Entries, UndoFold};
use super::followed_table::{FollowedTable, salted};
use super::row::{RowFate, class_of};
use crate::error::{Code, Error, Result};
use crate::model::Oid;
use crate::model::keywords::except_table;
use crate::repair::{EventClass, RowIdentity};
use crate::rows::{Item, Step, TableShapes};

impl UndoFold {
    /// Rows that differ only in values that the journal lacks are interchangeable only if all of them are written.
    pub(super) fn check_recognisable(&self, table: &FollowedTable) -> Result<()> {
        let shape = &table.shape;
        let seeded = self
            .seeded
            .iter()
            .any(|leaf| self.schema_mapping.root(self.schema_mapping.wanted_schema.view.catalog(), *leaf) == shape.oid);
        if seeded || table.selected.is_none() {
            return Ok(());
        }
        match shape.unknown_in_keyless().next() {
            None => Ok(()),
            Some(column) => Err(Error::refused(
                Code::SchemaChanged,
                format!("the rows of {} cannot be followed through a later schema change", shape.name),
            )
            .detail(format!(
                "it has no key, and its column {} was rewritten without journaling the values",
                shape.columns[column].name
            ))
            .hint(format!("leave the table out with {}, or select that change too", except_table(&shape.name)))),
        }
    }

    pub(super) fn count_duplicates<'a>(
        &mut self,
        shapes: &TableShapes,
        entries: &dyn Fn(&BTreeSet<Oid>) -> Result<Entries<'a>>,
        copies: &mut dyn RowCounter,
    ) -> Result<()> {
        let wanted = |root: Oid| self.classes.tables.as_ref().is_none_or(|tables| tables.contains(&root));
        // Only a table that has always had the same immediate key is sure to need none.
        let known = std::cell::RefCell::new(rustc_hash::FxHashMap::default());
        let keyed = |root: Oid| {
            shapes
                .family(root)
                .is_none_or(|family| family.following_from(self.classes.start.saturating_sub(1)) == RowIdentity::Key)
        };
        let doubtful = |table: Oid| {
            *known.borrow_mut().entry(table).or_insert_with(|| wanted(shapes.root(table)) && !keyed(shapes.root(table)))
        };
        if self.classes.tables.as_ref().is_some_and(|tables| !tables.iter().any(|table| doubtful(*table))) {
            return Ok(());
        }
        let all = shapes.view.catalog().all().filter_map(|versions| Some(versions.first()?.def.oid));
        let tables: BTreeSet<Oid> = all.filter(|table| doubtful(*table)).collect();
        for entry in entries(&tables)? {
            let entry = entry?;
            if entry.txn.counts.iter().any(|(table, counts)| counts.updates + counts.deletes > 0 && doubtful(*table)) {
                let kept = |step: &Step| {
                    class_of(step, entry.txn.xid, &self.classes) == EventClass::Kept
                        && !self.own.contains(entry.txn.xid.0)
                };
                self.duplicates.gather(shapes, &entry, |step| wanted(step.shape.oid), kept)?;
            }
        }
        let store = &mut self.store;
        self.duplicates.discount(!self.fresh, |table, image| {
            let mut next = store.ends(salted(image, table, RowFate::Live))?.map(|(first, _)| first);
            let mut live = 0;
            while let Some(id) = next {
                live += i64::from(store.load(id)?.fate == RowFate::Live);
                next = store.next(id)?;
            }
            Ok(live)
        })?;
        if self.duplicates.is_empty() {
            return Ok(());
        }
        self.duplicates.add_live(copies)?;
        for entry in entries(&tables)? {
            let entry = entry?;
            if self.duplicates.concerns(shapes, &entry.txn) {
                for item in shapes.items(&entry) {
                    if let Item::Step(step) = item? {
                        self.duplicates.count(&step, -1);
                    }
                }
            }
        }
        Ok(())
    }
}
