//! Keeps an object's id in the journal when the server gives it another address and nothing else has changed.
//!
//! REINDEX CONCURRENTLY gives an index a new OID. An undo moves a column to the end of its table by making a twin,
//! copying the values and dropping the original. The journal never shows the twin: once the original is gone, the twin
//! has its number and its name, and so the column's history goes on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use xxhash_rust::xxh3::xxh3_64;

use crate::model::{Catalog, Object, ObjectId, ObjectKind, Objects, SchemaChange, TableDef};

const TWIN: &str = "walback_moved_";

/// What a column's twin is called. It goes by the name, since the numbers differ between partitions.
pub fn twin_name(column: &str) -> String {
    format!("{TWIN}{:x}", xxh3_64(column.as_bytes()))
}

/// The journal's ids for the server's addresses, as of one description.
#[derive(Default)]
struct Aliases {
    new: BTreeMap<ObjectId, ObjectId>,
    /// The twins whose originals are still there.
    hidden: BTreeSet<ObjectId>,
}

impl Aliases {
    fn find(change: &SchemaChange, known: &Objects) -> Self {
        let present: BTreeSet<ObjectId> = change.objects.iter().map(|object| object.id).collect();
        let mut aliases = Self::default();
        for object in change.objects.iter().filter(|object| known.now(known.id_at(object.id)).is_none()) {
            let is_twin = object.kind == ObjectKind::Column && object.name.starts_with(TWIN);
            if !is_twin && object.kind != ObjectKind::Index {
                continue;
            }
            let is_original = |old: &&Arc<Object>| match is_twin {
                true => twin_name(&old.name) == object.name,
                false => old.name == object.name && !change.gone.contains(&old.address()),
            };
            match known.within(object.unit).filter(|old| old.kind == object.kind).find(is_original) {
                Some(old) if !present.contains(&old.address()) => _ = aliases.new.insert(object.id, old.id),
                Some(_) if is_twin => _ = aliases.hidden.insert(object.id),
                _ => {}
            }
        }
        aliases
    }

    fn id(&self, known: &Objects, address: ObjectId) -> ObjectId {
        self.new.get(&address).copied().unwrap_or_else(|| known.id_at(address))
    }

    fn name(&self, known: &Objects, id: ObjectId, name: &mut String) {
        if let Some(original) = known.now(id)
            && name.starts_with(TWIN)
        {
            name.clone_from(&original.name);
        }
    }

    fn table(&self, known: &Objects, table: &mut TableDef) {
        let oid = table.oid;
        let number = |number: i16| self.id(known, ObjectId::column(oid, number)).2 as i16;
        table.columns.retain(|column| !self.hidden.contains(&ObjectId::column(oid, column.number)));
        for column in &mut table.columns {
            column.number = number(column.number);
            self.name(known, ObjectId::column(oid, column.number), &mut column.name);
        }
        let lists = table.key.iter_mut().map(|key| &mut key.columns);
        for listed in lists.chain(table.cascades.iter_mut().map(|cascade| &mut cascade.columns)).flatten() {
            *listed = number(*listed);
        }
        if let Some(key) = &mut table.key {
            key.index = self.id(known, ObjectId::relation(key.index)).1;
        }
    }

    fn object(&self, known: &Objects, object: &mut Object) {
        let address = object.id;
        object.references_mut().for_each(|id| *id = self.id(known, *id));
        object.uses.sort_unstable();
        if object.id != address {
            object.moved_to = Some(address);
            self.name(known, object.id, &mut object.name);
        }
    }
}

/// A live table's definition, with the numbers that the journal has for its columns.
pub fn as_journaled(mut table: TableDef, known: &Catalog) -> TableDef {
    Aliases::default().table(&known.objects, &mut table);
    table
}

pub fn apply(change: &mut SchemaChange, known: &Catalog) {
    let known = &known.objects;
    let aliases = Aliases::find(change, known);
    if !aliases.hidden.is_empty() {
        // Filling the twins rewrites the table, and changes no value.
        change.rewritten.clear();
    }
    change.objects.retain(|object| !aliases.hidden.contains(&object.id));
    for object in &mut change.objects {
        aliases.object(known, Arc::make_mut(object));
    }
    for table in &mut change.tables {
        aliases.table(known, Arc::make_mut(table));
    }
    for id in change.gone.iter_mut().chain(change.writers.iter_mut().map(|(id, _)| id)) {
        *id = aliases.id(known, *id);
    }
    change.gone.retain(|gone| !aliases.new.values().any(|taken_over| taken_over == gone));
}
