//! Keeps a restored child from being handed to a new parent that merely has its old parent's key.
//!
//! The foreign key is satisfied in that case, so the server cannot see the problem. Keys are compared as text.

use std::{collections::BTreeSet, path::Path};

use roaring::RoaringBitmap;

use super::fold::UndoFold;
use super::row::{RowFate, class_of};
use crate::error::Result;
use crate::journal::{Span, View, Window};
use crate::model::{EventId, Image, Object, ObjectId, Oid, Transaction, Xid};
use crate::repair::{Conflict, ConflictKind, EventClass, ForeignKey, digest};
use crate::rows::{Item, TableShapes};
use crate::spill::{HashFile, RowId};

pub struct ParentHistory {
    links: Vec<ForeignKey>,
    /// For each link and parent key, the last kept event that removed the key and its transaction.
    removed_at: HashFile,
    removed_by: HashFile,
    any: bool,
    cursor: EventId,
}

fn key(link: usize, image: &Image, columns: &[usize]) -> u128 {
    digest(columns.iter().map(|column| &image[*column])) ^ (link as u128) << 32
}

impl ForeignKey {
    /// The foreign keys that the plan brings back.
    pub fn restored(shapes: &TableShapes) -> Vec<Self> {
        let target = &shapes.schema_mapping.wanted_schema;
        let work = &shapes.schema_mapping.diff;
        let link = |key: &Object| {
            let child = shapes.shape(key.unit.1)?;
            let parent = shapes.shape(key.link("references").first()?.1)?;
            let named = |lineage: &ObjectId| Some(parent.columns[parent.position_of(*lineage)?].name.clone());
            let conflict = Conflict {
                constraint: Some(key.name.clone()),
                other_table: Some(parent.name.clone()),
                columns: key
                    .link("columns")
                    .iter()
                    .map(|lineage| child.position_of(*lineage))
                    .collect::<Option<_>>()?,
                ..Conflict::new(ConflictKind::ParentGone)
            };
            let parent_columns = key.link("references").iter().map(named).collect::<Option<_>>()?;
            Some(Self { child: child.oid, parent: parent.oid, parent_columns, conflict })
        };
        let made = work
            .make
            .iter()
            .filter(|lineage| !work.remove.contains(lineage))
            .filter_map(|lineage| target.get(*lineage));
        made.filter(|key| key.facet("unvalidated").is_none()).filter_map(link).collect()
    }
}

impl ParentHistory {
    pub fn new(links: Vec<ForeignKey>, start: EventId, scratch: &Path) -> Self {
        let table = || HashFile::new(scratch.into(), 4 << 20);
        Self { links, removed_at: table(), removed_by: table(), any: false, cursor: start }
    }

    fn parent_columns(&self, shapes: &TableShapes) -> Vec<Option<Vec<usize>>> {
        let positions = |link: &ForeignKey| {
            let shape = shapes.shape(link.parent)?;
            link.parent_columns.iter().map(|name| shape.position(name)).collect()
        };
        self.links.iter().map(positions).collect()
    }

    fn read(&mut self, shapes: &TableShapes, fold: &UndoFold, columns: &[Option<Vec<usize>>]) -> Result<()> {
        let view = &shapes.view;
        let parents: BTreeSet<Oid> = self.links.iter().map(|link| link.parent).collect();
        let may_remove = |txn: &Transaction| {
            let is_parent = |table: Oid| shapes.roots(table).any(|root| parents.contains(&root));
            txn.counts.iter().any(|(table, n)| n.updates + n.deletes > 0 && is_parent(*table))
        };
        let may_matter = |span: &Span| span.as_one().is_none_or(|whole| may_remove(&whole));
        for entry in view.entries_where(Window::from_event(self.cursor), may_matter)? {
            let entry = entry?;
            let txn = &entry.txn;
            let removes = may_remove(txn);
            for item in shapes.items(&entry).take_while(|_| removes && !fold.own.contains(txn.xid.0)) {
                let Item::Step(step) = item? else { continue };
                for (at, _) in self.links.iter().enumerate().filter(|(_, link)| link.parent == step.shape.oid) {
                    let (Some(before), Some(columns)) = (&step.before, &columns[at]) else { continue };
                    let leaves = step.after.is_none() || step.changed().any(|column| columns.contains(&column));
                    if leaves && class_of(&step, txn.xid, &fold.classes) == EventClass::Kept {
                        self.removed_at.set(key(at, before, columns), step.id + 1)?;
                        self.removed_by.set(key(at, before, columns), txn.xid.0)?;
                        self.any = true;
                    }
                }
            }
        }
        self.cursor = view.end();
        Ok(())
    }

    /// The rows among `rows` whose repair would make them refer to a parent other than the one they had.
    pub fn orphans(
        &mut self,
        view: &View,
        fold: &mut UndoFold,
        rows: &RoaringBitmap,
    ) -> Result<Vec<(RowId, Conflict)>> {
        if self.links.is_empty() {
            return Ok(Vec::new());
        }
        let shapes = fold.shapes(view);
        let columns = self.parent_columns(&shapes);
        self.read(&shapes, fold, &columns)?;

        // A parent that the selection removed either comes back under its key, or is lost to its children for good.
        let policy = fold.rules.policy;
        for id in rows
            .iter()
            .take_while(|_| self.links.iter().any(|link| fold.tables.contains_key(&link.parent)))
            .collect::<RoaringBitmap>()
        {
            let mut row = fold.row(id)?;
            let Some(old) = row.undamaged() else { continue };
            if row.selected.is_none() {
                continue;
            }
            let target = row.row_repair(policy).wanted;
            for (at, _) in self.links.iter().enumerate().filter(|(_, link)| link.parent == row.table) {
                let Some(columns) = &columns[at] else { continue };
                let old = key(at, &old, columns);
                if row.fate == RowFate::Deleted || old != key(at, &row.image, columns) {
                    let returns = target.as_ref().is_some_and(|target| key(at, target, columns) == old);
                    self.removed_at.set(old, if returns { 0 } else { EventId::MAX })?;
                    self.any |= !returns;
                }
            }
        }

        let mut orphans = Vec::new();
        for id in rows.iter().take_while(|_| self.any) {
            let mut row = fold.row(id)?;
            let row_repair = row.row_repair(policy);
            let (Some(target), Some((since, _))) = (&row_repair.wanted, row.selected) else { continue };
            for (at, link) in self.links.iter().enumerate().filter(|(_, link)| link.child == row.table) {
                let own = &link.conflict.columns;
                let restored = own.iter().any(|column| row_repair.changes(*column))
                    && own.iter().all(|column| target[*column].is_some());
                if restored && self.removed_at.get(key(at, target, own))? > since + 1 {
                    let later = Some(Xid(self.removed_by.get(key(at, target, own))?)).filter(|xid| xid.0 != 0);
                    orphans.push((id, Conflict { later: later.into_iter().collect(), ..link.conflict.clone() }));
                }
            }
        }
        Ok(orphans)
    }
}
