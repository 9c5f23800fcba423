//! Lets later rows follow their parents, whose keys the selection changed and the undo changes back.

use std::collections::BTreeSet;
use std::path::Path;

use super::row::{Row, RowFate};
use crate::error::Result;
use crate::model::{EventId, Image, Oid, Reference, Value};
use crate::repair::{digest, is_stand_in};
use crate::rows::{Step, TableShapes};
use crate::spill::{HashFile, RowId, Store};

/// A foreign key, with its columns by their places in the two shapes.
struct Link {
    child: Oid,
    parent: Oid,
    columns: Vec<usize>,
    referenced: Vec<usize>,
}

pub struct MovedKeys {
    /// Read when the first row is damaged.
    links: Option<Vec<Link>>,
    /// For each link and damaged key, the parent that last had it.
    parents: HashFile,
    children: BTreeSet<Oid>,
}

fn key(link: usize, image: &Image, columns: &[usize]) -> u128 {
    digest(columns.iter().map(|column| &image[*column])) ^ (link as u128) << 32
}

fn links(shapes: &TableShapes) -> Vec<Link> {
    let link = |reference: &Reference| {
        let (child, parent) = (shapes.shape(reference.child)?, shapes.shape(reference.parent)?);
        let columns = reference.columns.iter().map(|column| child.position_of(*column)).collect::<Option<_>>()?;
        let referenced =
            reference.referenced.iter().map(|column| parent.position_of(*column)).collect::<Option<_>>()?;
        Some(Link { child: child.oid, parent: parent.oid, columns, referenced })
    };
    let tables = shapes.schema_mapping.classes.as_ref().and_then(|classes| classes.tables.as_ref());
    let mut all = shapes.view.catalog().references_at(EventId::MAX);
    // Only the selection's own tables can begin a chain of keys.
    let mut reached: Vec<Reference> =
        all.extract_if(.., |own| tables.is_none_or(|tables| tables.contains(&own.parent))).collect();
    let mut next = 0;
    while let Some(above) = reached.get(next).map(|own| own.columns.clone()) {
        reached.extend(
            all.extract_if(.., |own| own.referenced.iter().any(|column| above.contains(column))).collect::<Vec<_>>(),
        );
        next += 1;
    }
    reached.iter().filter_map(link).collect()
}

impl MovedKeys {
    pub fn new(scratch: &Path) -> Self {
        Self { links: None, parents: HashFile::new(scratch.into(), 4 << 20), children: BTreeSet::new() }
    }

    pub fn concerns(&self, table: Oid) -> bool {
        self.children.contains(&table)
    }

    /// Takes in a row that a step has just changed.
    pub fn note(&mut self, shapes: &TableShapes, id: RowId, row: &Row) -> Result<()> {
        let links = self.links.get_or_insert_with(|| links(shapes));
        for (n, link) in
            links.iter().enumerate().filter(|(_, link)| link.parent == row.table && row.fate == RowFate::Live)
        {
            if link.referenced.iter().any(|column| row.wanted(*column) != &row.image[*column]) {
                self.parents.set(key(n, &row.image, &link.referenced), id.into())?;
                self.children.insert(link.child);
            }
        }
        Ok(())
    }

    /// What a later step would have written in place of its references, had the selection never run.
    pub fn redirections(&mut self, step: &Step, store: &mut Store<Row>) -> Result<Vec<(usize, Value)>> {
        let mut found = Vec::new();
        let Some(after) = step.after.as_ref().filter(|_| self.concerns(step.shape.oid)) else { return Ok(found) };
        for (n, link) in self.links.iter().flatten().enumerate().filter(|(_, link)| link.child == step.shape.oid) {
            let is_written = step.before.is_none() || step.changed().any(|column| link.columns.contains(&column));
            let id @ 1.. = self.parents.get(key(n, after, &link.columns))? else { continue };
            let parent = store.load(id as RowId)?;
            let pairs = || link.columns.iter().copied().zip(link.referenced.iter().copied());
            let is_its = pairs().all(|(own, above)| {
                after[own].is_some() && after[own] == parent.image[above] && !is_stand_in(parent.wanted(above))
            });
            if is_written && is_its && parent.fate == RowFate::Live && !parent.is_removed() {
                found.extend(
                    pairs()
                        .map(|(own, above)| (own, parent.wanted(above).clone()))
                        .filter(|(own, value)| after[*own] != *value),
                );
            }
        }

        Ok(found)
    }
}
