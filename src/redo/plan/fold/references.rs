//! The foreign keys between tables that differ in the target.

use std::collections::BTreeSet;
use std::rc::Rc;

use roaring::RoaringBitmap;

use super::{Context, RedoFold, Table};
use crate::error::Result;
use crate::model::{ObjectKind, Oid};
use crate::redo::plan::diverged::Identity;
use crate::redo::plan::row::Row;
use crate::repair::{RowIdentity, SetAsideKind, SetAsideReason, TableShape};
use crate::rows::TableShapes;

/// A foreign key of the source to a table's own key, by the positions of its columns.
pub struct Reference {
    parent: Oid,
    pairs: Vec<(usize, usize)>,
}

impl RedoFold {
    pub(super) fn table(&mut self, shapes: &TableShapes, shape: &TableShape) -> Rc<Table> {
        let ledger = &self.ledger;
        let build = || {
            let is_diverged = |table: Oid| ledger.diverged.contains(&shapes.root(table));
            let mut unsettled = is_diverged(shape.oid);
            let mut references = Vec::new();
            let objects = shapes.view.catalog().objects.current().take_while(|_| !ledger.diverged.is_empty());
            for key in objects.filter(|object| object.kind == ObjectKind::Constraint) {
                let Some(parent) = key.link("references").first().map(|column| column.1) else { continue };
                let ends = [key.unit.1, parent];
                unsettled |= ends.iter().any(|end| shapes.root(*end) == shape.oid) && ends.into_iter().any(is_diverged);
                let Some(above) = shapes.shape(parent) else {
                    continue;
                };
                if key.unit.1 != shape.oid || !is_diverged(parent) {
                    continue;
                }
                let pair = |(own, other): (&_, &_)| shape.position_of(*own).zip(above.position_of(*other));
                let pairs: Option<Vec<_>> = key.link("columns").iter().zip(key.link("references")).map(pair).collect();
                let is_key = |pairs: &Vec<(usize, usize)>| {
                    pairs.iter().map(|(_, at)| at).collect::<BTreeSet<_>>() == above.key.iter().collect()
                };
                references.extend(pairs.filter(is_key).map(|pairs| Reference { parent, pairs }));
            }
            Rc::new(Table { identity: Identity::new(shapes, ledger, shape), unsettled, references })
        };
        self.tables.entry(shape.oid).or_insert_with(build).clone()
    }

    /// The rows that refer to a parent which the target lacks or has under another key. The target's foreign key
    /// may well be satisfied, by another row.
    pub fn orphans(&mut self, cx: &mut Context) -> Result<Vec<(SetAsideReason, RoaringBitmap)>> {
        let mut found = Vec::new();
        for (binding, rows) in self.rows.clone() {
            let source = self.bindings[&binding].source.clone();
            if cx.peer_writes.is_some() && self.bindings[&binding].is_compared() {
                continue;
            }
            for reference in &self.table(cx.shapes, &source).references {
                let Some(above) = cx.shapes.shape(reference.parent) else { continue };
                let parent = self.table(cx.shapes, &above);
                let mut orphans = RoaringBitmap::new();
                for id in rows.iter().take_while(|_| parent.identity.following == RowIdentity::Key) {
                    let row = self.store.load(id)?;
                    if row.gone || !row.wanted || !reference.pairs.iter().any(|(own, _)| row.writes(*own)) {
                        continue;
                    }
                    let mut image = vec![None; above.columns.len()];
                    reference.pairs.iter().for_each(|(own, other)| image[*other] = row.image[*own].clone());
                    let there = self.candidate(cx.diverged, parent.identity.key(&image))?;
                    let is_another =
                        |(_, row): (_, Row)| row.held || row.differs_in(|column| above.key.contains(&column));
                    orphans.extend(there.is_some_and(is_another).then_some(id));
                }
                let why = format!(
                    "the row of {} that it refers to was set aside, or has another key in the target",
                    above.name
                );
                found.extend(
                    (!orphans.is_empty())
                        .then(|| (SetAsideReason::new(SetAsideKind::Dependent, &source.name, why), orphans)),
                );
            }
        }
        Ok(found)
    }
}
