//! Gives rows that came after a TRUNCATE … RESTART IDENTITY the keys that they would have had without it.
//!
//! All of a table's later keys move up by the same amount, so that every reference to one can be moved alike.

use std::collections::BTreeMap;

use crate::ddl::WantedSchema;
use crate::error::{Code, Error, Result};
use crate::model::{Image, ObjectId, ObjectKind, Oid, Value};
use crate::repair::{EventClass, TableShape};

#[derive(Clone, Default)]
struct Key {
    /// Where its sequence starts again.
    start: i128,
    /// The highest key that the selection removed.
    highest: Option<i128>,
    shift: Option<i128>,
}

#[derive(Clone, Default)]
pub struct Renumbering {
    keys: BTreeMap<ObjectId, Key>,
    /// Each key column and each column that refers to one, with that key.
    columns: BTreeMap<ObjectId, ObjectId>,
}

fn number(value: &Value) -> Option<i128> {
    crate::model::ascii(value)?.parse().ok()
}

impl Renumbering {
    pub fn add(&mut self, target: &WantedSchema, shape: &TableShape) -> Result<()> {
        let ([column], true) =
            (&shape.key[..], shape.key.iter().all(|column| [20, 21, 23].contains(&shape.columns[*column].form.base)))
        else {
            return Err(Error::usage(Code::BadRenumber, format!("{} cannot be renumbered", shape.name))
                .detail("its key is not one integer column")
                .hint("leave --renumber out"));
        };
        let key = shape.column_plans[*column].lineage;
        let supplier = target.get(key).and_then(|column| target.supplier(column));
        let sequences = supplier
            .into_iter()
            .flat_map(|supplier| supplier.uses.iter().filter_map(|used| target.get(*used)).chain([supplier]));
        let start = sequences.filter_map(|sequence| sequence.facet("start with")?.parse().ok()).next().unwrap_or(1);
        self.keys.insert(key, Key { start, ..Key::default() });
        let lineages = target.objects().current().map(|object| object.id).chain(target.changed.keys().copied());
        let foreign: Vec<_> = lineages
            .filter_map(|lineage| target.get(lineage))
            .filter(|object| object.kind == ObjectKind::Constraint)
            .collect();
        let mut pending = vec![key];
        while let Some(parent) = pending.pop() {
            if self.columns.insert(parent, key).is_none() {
                let pairs = foreign.iter().flat_map(|key| key.link("references").iter().zip(key.link("columns")));
                pending.extend(pairs.filter(|(referenced, _)| **referenced == parent).map(|(_, child)| *child));
            }
        }
        Ok(())
    }

    /// The tables whose rows it may change.
    pub fn tables(&self) -> impl Iterator<Item = Oid> {
        self.columns.keys().map(|column| column.1)
    }

    pub fn concerns(&self, table: Oid) -> bool {
        self.tables().any(|own| own == table)
    }

    /// Takes in a row that a TRUNCATE or a DROP removed.
    pub fn note_old(&mut self, shape: &TableShape, image: &Image, class: EventClass) {
        if class == EventClass::Selected {
            for (lineage, key) in self.keys.iter_mut() {
                key.highest = key.highest.max(shape.position_of(*lineage).and_then(|column| number(&image[column])));
            }
        }
    }

    /// What a later value should be instead. Keys that never went back to the start stay as they are.
    pub fn moved(&mut self, column: ObjectId, value: &Value) -> Option<Value> {
        let key = self.keys.get_mut(self.columns.get(&column)?)?;
        let value = number(value)?;
        let highest = key.highest?;
        let shift = *key.shift.get_or_insert(if value <= highest { highest - key.start.min(value) + 1 } else { 0 });
        (shift != 0).then(|| Some((value + shift).to_string().into_bytes().into()))
    }

    /// Each key column with the amount that it moves by.
    pub fn shifts(&self) -> impl Iterator<Item = (ObjectId, i128)> {
        self.keys.iter().filter_map(|(lineage, key)| Some((*lineage, key.shift.filter(|shift| *shift != 0)?)))
    }
}
