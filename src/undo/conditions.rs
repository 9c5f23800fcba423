//! Applies `--where` and `--except where=` to the rows that a DROP or a TRUNCATE took.

use std::collections::BTreeSet;

use roaring::RoaringBitmap;

use super::evaluate::UndoSession;
use super::plan::Row;
use crate::error::Result;
use crate::model::{EventId, Image, ObjectId, Oid, Reference};
use crate::repair::{TableShape, digest};
use crate::select::{Condition, Predicates, names_a_column};
use crate::spill::HashFile;

const AT_ONCE: usize = 2000;

/// One side of a foreign key in a row. `None` if it refers to nothing.
fn link(shape: &TableShape, columns: &[ObjectId], image: &Image) -> Option<u128> {
    let value = |column: &ObjectId| Some(&image[shape.position_of(*column)?]).filter(|value| value.is_some());
    Some(digest(columns.iter().map(value).collect::<Option<Vec<_>>>()?))
}

impl UndoSession<'_> {
    /// Forgets those of the rows that are not to come back.
    pub fn apply_conditions(&mut self) -> Result<()> {
        let conditions = &self.spec.selected.conditions;
        let mut pending = Vec::from_iter(std::mem::take(&mut self.fold.emptied_rows));
        pending.retain(|((event, _), _)| conditions.contains_key(event));
        if pending.is_empty() {
            return Ok(());
        }
        let root = |table: &Oid| self.schema_plan.schema_mapping.root(self.view.catalog(), *table);
        let mut judged: BTreeSet<Oid> = conditions.values().flatten().flat_map(|own| &own.tables).map(root).collect();
        judged.extend(self.fold.tables.keys());
        let mut references = self.view.catalog().references_at(self.fold.classes.start.saturating_sub(1));
        references.retain(|own| own.parent != own.child && judged.contains(&own.parent));
        while !pending.is_empty() {
            let is_pending = |parent: Oid| pending.iter().any(|((_, table), _)| *table == parent);
            let waits = |table: Oid| references.iter().any(|own| own.child == table && is_pending(own.parent));
            let next = pending.iter().position(|((_, table), _)| !waits(*table)).unwrap_or(0);
            let (emptied, rows) = pending.remove(next);
            let parents: Vec<&Reference> = references.iter().filter(|own| own.child == emptied.1).collect();
            self.narrow(emptied, &rows, &parents)?;
        }
        Ok(())
    }

    fn narrow(&mut self, (event, table): (EventId, Oid), rows: &RoaringBitmap, parents: &[&Reference]) -> Result<()> {
        let shape = self.fold.shape(table).clone();
        for condition in &self.spec.selected.conditions[&event] {
            if !condition
                .tables
                .iter()
                .any(|own| self.schema_plan.schema_mapping.root(self.view.catalog(), *own) == table)
            {
                continue;
            }
            let goes_with_parents = !parents.is_empty() && !names_a_column(&condition.predicate, &shape.def);
            let mut keys = goes_with_parents.then(|| self.keys_that_match(condition, parents)).transpose()?;
            let mut rows = rows.iter().peekable();
            while rows.peek().is_some() {
                let mut lost = Vec::new();
                for id in rows.by_ref().take(AT_ONCE) {
                    lost.extend(self.fold.row(id)?.lost_images().map(|images| (id, images)));
                }
                let images: Vec<&Image> = lost.iter().flat_map(|(_, images)| images).collect();
                let answers = match &mut keys {
                    None => {
                        let deletes: Vec<_> = images.iter().map(|image| [Some(*image), None]).collect();
                        self.evaluator.test(&shape, &condition.predicate, &deletes)?
                    }
                    Some(keys) => images
                        .iter()
                        .map(|image| has_parent_among(keys, &shape, parents, image))
                        .collect::<Result<_>>()?,
                };
                for ((id, _), answers) in lost.iter().zip(answers.chunks(2)) {
                    if answers.contains(&true) == condition.leaves_out {
                        self.fold.update(*id, Row::finish)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// The keys of the parents that come back or, for a condition that leaves rows out, of those that do not.
    fn keys_that_match(&mut self, condition: &Condition, parents: &[&Reference]) -> Result<HashFile> {
        let mut keys = HashFile::new(self.fold.scratch.clone(), 4 << 20);
        for (reference, n) in parents.iter().zip(0_u128..) {
            let Some((shape, rows)) =
                self.fold.tables.get(&reference.parent).map(|own| (own.shape.clone(), own.rows.clone()))
            else {
                continue;
            };
            for id in rows {
                let row = self.fold.row(id)?;
                let image = match condition.leaves_out {
                    true => row.is_finished().then_some(row.image),
                    false => row.lost_images().map(|[_, undamaged]| undamaged),
                };
                if let Some(key) = image.and_then(|image| link(&shape, &reference.referenced, &image)) {
                    keys.set(key ^ n, 1)?;
                }
            }
        }
        Ok(keys)
    }
}

fn has_parent_among(keys: &mut HashFile, shape: &TableShape, parents: &[&Reference], image: &Image) -> Result<bool> {
    for (reference, n) in parents.iter().zip(0_u128..) {
        if let Some(key) = link(shape, &reference.columns, image)
            && keys.get(key ^ n)? != 0
        {
            return Ok(true);
        }
    }
    Ok(false)
}
