//! Later writes to the tables that the plan drops. Those to a shadow table go to the original that gets its name back.

use std::sync::Arc;

use super::fold::UndoFold;
use super::loss::Loss;
use super::row::{Row, RowFate};
use crate::error::Result;
use crate::journal::Entry;
use crate::model::{ColumnDef, Image, ObjectId, Oid, Transaction, Value};
use crate::repair::{EventClass, TableShape};
use crate::rows::{Converter, Item, LiveChange, SchemaMapping, ShadowTable, Step, TableShapes, copied};
use crate::spill::RowId;

/// In place of a row: later work has deleted it, or changed its key.
const GONE: u64 = u64::MAX;

/// A change to a shadow, in the columns of its original.
struct Translation {
    before: Option<Image>,
    after: Option<Image>,
    /// The columns that it wrote, and the carries that it makes due with their columns.
    written: Vec<usize>,
    carries: Vec<(usize, usize)>,
    /// It also wrote what the original cannot take.
    has_rest: bool,
}

/// What an insert that leaves the column out gives it. `None` if that differs from row to row.
fn constant_default(
    mapping: &SchemaMapping,
    converter: &dyn Converter,
    (lineage, column): (ObjectId, &ColumnDef),
) -> Result<Option<Value>> {
    let default = mapping.wanted_schema.get(lineage).and_then(|column| mapping.wanted_schema.supplier(column));
    let Some(default) = default else { return Ok(Some(None)) };
    if default.text("constant").is_empty() {
        return Ok(None);
    }
    let owner = mapping.wanted_schema.objects().owner(lineage.1, mapping.start());
    converter.evaluate(&default.sql("expression"), &column.type_name, owner)
}

impl UndoFold {
    /// Takes in the kept changes of a transaction to dropped tables.
    pub fn write_dropped_tables(&mut self, shapes: &TableShapes, entry: &Entry) -> Result<()> {
        let (txn, mapping) = (&entry.txn, &shapes.schema_mapping);
        for item in shapes.live().items(entry) {
            let (id, table, step) = match item? {
                Item::Step(step) => (step.id, step.leaves[usize::from(!mapping.is_doomed(step.leaves[0]))], Some(step)),
                Item::Unreadable { id, table, .. } => (id, table, None),
                Item::Doomed { .. } | Item::Note(_) => continue,
            };
            if !mapping.is_doomed(table) || !self.is_dropped_write(txn.xid, id, table) {
                continue;
            }
            let object = ObjectId::relation(mapping.lineage(table));
            let Some(step) = step else {
                self.drop_write(object, txn.xid, false);
                continue;
            };
            let live = LiveChange {
                shape: step.shape.clone(),
                before: step.before.clone(),
                after: step.after.clone(),
                present: Vec::new(),
                drawn: Vec::new(),
            };
            let has_data = match mapping.replacements.shadows.iter().find(|own| own.shadow == step.shape.oid) {
                Some(shadow) => !self.follow_shadow(shapes, shadow, (&step, &live), txn)?,
                None => step.after.is_some() || !shapes.view.catalog().deletes_parents_of(step.shape.oid, txn),
            };
            let is_saved = self.save(step.leaves, &live, (has_data, &[]), (id, txn.xid))?;
            if has_data {
                self.drop_write(object, txn.xid, is_saved);
            }
        }
        Ok(())
    }

    /// No saved table can stand for the emptying of a table whose original comes back.
    pub fn truncate_dropped(&mut self, table: Oid, txn: &Transaction) -> Result<()> {
        let root = self.schema_mapping.wanted_schema.view.catalog().root(table);
        if self
            .schema_mapping
            .replacements
            .shadows
            .iter()
            .any(|own| own.shadow == root && own.since <= txn.events.start)
        {
            self.drop_write(ObjectId::relation(table), txn.xid, false);
        }
        self.forget_saved(table)
    }

    /// Returns whether the original has all that the step wrote.
    fn follow_shadow(
        &mut self,
        shapes: &TableShapes,
        shadow: &ShadowTable,
        (step, live): (&Step, &LiveChange),
        txn: &Transaction,
    ) -> Result<bool> {
        let counts = |root: Oid| txn.counts_in(|table| shapes.root(table) == root);
        // A trigger keeps the two in step. Before the swap it may insert a row that the original only updates.
        let mirrored = counts(shadow.original);
        if step.id < shadow.since || mirrored.total() > 0 {
            return Ok(if step.id < shadow.since { mirrored.total() > 0 } else { mirrored == counts(shadow.shadow) });
        }
        let Some(shape) = self.follow_whole(shapes, shadow.original, step, txn)? else { return Ok(false) };
        let Some(change) = self.translate(shapes, (shadow, &shape), (step, live), txn)? else { return Ok(false) };
        let (at, table) = ((step.id, txn.xid), &self.tables[&shape.oid]);
        let [old_key, new_key] =
            [&change.before, &change.after].map(|image| image.as_ref().map(|own| table.key(own, RowFate::Live)));
        let (id, mut row) = match (&change.before, &change.after) {
            (Some(before), _) => match self.original_row(&shape, before)? {
                Some(found) => found,
                None => return Ok(false),
            },
            (None, after) => {
                (self.store.allocate(), Row::to_insert(shape.oid, after.clone().unwrap_or_default(), at.0, at.1))
            }
        };
        match (&change.before, &change.after) {
            (Some(before), Some(after)) => {
                for column in change.written.iter().copied() {
                    let sides = [before[column].clone(), after[column].clone()];
                    row.follow(column, sides, at, self.rules.policy_of(shape.oid));
                }
            }
            (_, None) => row.remove(at.0, at.1),
            (None, _) => {}
        }
        for (carry, column) in change.carries {
            self.await_value((id, &mut row), (carry, column), live.after.as_ref(), at);
            self.later_data.carried.entry(shape.column_plans[column].lineage).or_default().insert(id);
        }
        old_key.map_or(Ok(()), |key| self.shadow_rows.keys.set(key, GONE))?;
        new_key.map_or(Ok(()), |key| self.shadow_rows.keys.set(key, id.into()))?;
        self.tables.get_mut(&shape.oid).expect("it is followed").rows.insert(id);
        self.later_data.carried.entry(ObjectId::relation(shape.oid)).or_default().insert(id);
        self.dirty.insert(id);
        self.store.save(id, &row).map(|()| !change.has_rest)
    }

    /// Follows every row of the original from here on, as its DROP may have made us do already.
    fn follow_whole(
        &mut self,
        shapes: &TableShapes,
        original: Oid,
        step: &Step,
        txn: &Transaction,
    ) -> Result<Option<Arc<TableShape>>> {
        let Some(family) = shapes.family(original) else { return Ok(None) };
        for (leaf, track) in &family.tracks {
            let then =
                track.moments.iter().rfind(|moment| moment.version.since < step.id).map(|moment| &moment.version);
            if let Some(then) =
                then.filter(|then| !then.dropped && !then.def.partitioned && !self.seeded.contains(leaf))
            {
                let (shape, class, cells) = (family.shape.clone(), EventClass::Selected, Some(Vec::new()));
                self.seed(
                    shapes,
                    &Loss { shape, table: then.def.oid, leaf: *leaf, id: step.id, xid: txn.xid, class, cells },
                )?;
            }
        }
        // Its sequence has missed the later inserts, however many they were.
        Ok(self.tables.get_mut(&original).map(|table| {
            table.emptied = true;
            table.shape.clone()
        }))
    }

    fn original_row(&mut self, shape: &TableShape, image: &Image) -> Result<Option<(RowId, Row)>> {
        let [live, deleted] = [RowFate::Live, RowFate::Deleted].map(|fate| self.tables[&shape.oid].key(image, fate));
        match self.shadow_rows.keys.get(live)? {
            GONE => Ok(None),
            0 => Ok(self.first(live)?.or(self.first(deleted)?)),
            id => Ok(Some((id as RowId, self.store.load(id as RowId)?))),
        }
    }

    /// Whether an insert's value may be what the shadow gives a column by itself.
    fn is_default(&mut self, shapes: &TableShapes, step: &Step, at: usize, txn: &Transaction) -> Result<bool> {
        let column = &step.shape.columns[at];
        let unasked = match self.shadow_rows.defaults.entry(ObjectId::column(step.shape.oid, column.number)) {
            std::collections::btree_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::btree_map::Entry::Vacant(new) => {
                new.insert(shapes.default_values(&step.shape.def, column, step.id)?)
            }
        };
        Ok(step.after.as_ref().is_some_and(|after| unasked.may_be(&after[at], txn.time)))
    }

    /// `None` for an insert that the original cannot take.
    fn translate(
        &mut self,
        shapes: &TableShapes,
        (shadow, shape): (&ShadowTable, &TableShape),
        (step, live): (&Step, &LiveChange),
        txn: &Transaction,
    ) -> Result<Option<Translation>> {
        let mapping = &shapes.schema_mapping;
        let Some(converter) = &mapping.converter else { return Ok(None) };
        let is_insert = step.before.is_none();
        let absent: Image = (0..shape.columns.len()).map(|column| shapes.absent(shape, column)).collect();
        let [before, after] = [&step.before, &step.after].map(|image| image.as_ref().map(|_| absent.clone()));
        let mut change = Translation { before, after, written: Vec::new(), carries: Vec::new(), has_rest: false };
        let carries = || mapping.replacements.carries.iter().enumerate().filter(|(_, own)| own.source == shadow.shadow);
        for (at, carry) in carries().filter(|(_, own)| is_insert || own.reads.iter().any(|read| live.writes(*read))) {
            change.carries.extend(
                shape.position_of(carry.target).filter(|_| is_insert || !carry.fills()).map(|column| (at, column)),
            );
        }
        for (column, plan) in shape.column_plans.iter().enumerate().filter(|(_, plan)| is_insert && plan.live) {
            let is_supplied = shadow.columns.iter().any(|own| own.target == plan.lineage)
                || change.carries.iter().any(|(_, own)| *own == column);
            if is_supplied {
                continue;
            }
            let Some(value) = constant_default(mapping, &**converter, (plan.lineage, &shape.columns[column]))? else {
                return Ok(None);
            };
            change.after.iter_mut().for_each(|after| after[column] = value.clone());
        }
        for (at, def) in step.shape.columns.iter().enumerate() {
            let is_written = live.writes(def.number);
            let shared = shadow.columns.iter().find(|own| own.number == def.number);
            let Some((shared, column)) = shared.and_then(|own| Some((own, shape.position_of(own.target)?))) else {
                let is_read = carries().any(|(_, carry)| carry.takes(ObjectId::column(shadow.shadow, def.number)));
                change.has_rest |= is_written && !is_read && !(is_insert && self.is_default(shapes, step, at, txn)?);
                continue;
            };
            let mut sides: [Option<Value>; 2] = Default::default();
            for (side, image) in sides.iter_mut().zip([&step.before, &step.after]) {
                *side = image.as_ref().map(|image| image[at].clone());
            }
            let is_carried = change.carries.iter().any(|(_, own)| *own == column);
            if let Some(value) = sides[1].as_ref().filter(|_| (is_written || is_insert) && !is_carried) {
                let took_default = is_insert && !shared.has_same_default && self.is_default(shapes, step, at, txn)?;
                let is_plain = !took_default && (!shared.is_recoded || value.is_none());
                match is_plain.then(|| copied(shared.conversion.as_ref(), value, &**converter)).transpose()?.flatten() {
                    Some(value) => {
                        sides[1] = Some(value);
                        change.written.push(column);
                    }
                    None if is_insert => return Ok(None),
                    None => change.has_rest = true,
                }
            }
            for (image, value) in [&mut change.before, &mut change.after].into_iter().zip(sides) {
                image.iter_mut().zip(value).for_each(|(image, value)| image[column] = value);
            }
        }
        Ok(Some(change))
    }
}
