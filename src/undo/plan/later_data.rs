//! What becomes of later writes to the tables and columns that the plan drops: they are carried back, saved, or lost.

use super::fold::UndoFold;
use super::followed_table::{FollowedTable, salted};
use super::later_state::Carrying;
use super::row::{Carried, Row, RowFate};
use crate::error::Result;
use crate::model::{EventId, Image, ObjectId, Oid, Value, Xid};
use crate::repair::{RowIdentity, digest};
use crate::rows::{CarriedValue, Carry, LiveChange, SavedTable, Step, copied};

/// A direct write to the column itself wins over what is worked out for it.
fn is_due(carry: &Carry, column: usize, step: &Step, live: &LiveChange) -> bool {
    let is_direct = !carry.converts() && step.changed().any(|own| own == column);
    if step.id < carry.since {
        return false;
    } else if step.before.is_some() {
        return carry.reads.iter().any(|number| live.writes(*number)) && !is_direct || is_direct && carry.fills();
    }
    let is_written = |number: &i16| {
        let id = ObjectId::column(carry.source, *number);
        if live.present.contains(&id) { step.given.contains(&id) } else { live.writes(*number) }
    };
    carry.converts()
        || carry.fills()
        || !live.present.contains(&carry.target)
        || !step.given.contains(&carry.target) && carry.reads.iter().any(is_written)
}

impl UndoFold {
    /// For a kept step.
    pub fn carrying(&self, step: &Step) -> Result<Carrying> {
        let mapping = &self.schema_mapping;
        let mut lost = step.given.clone();
        lost.retain(|column| mapping.wanted_schema.is_doomed(*column));
        let mut due = Vec::new();
        let Some((live, after)) = step.live.as_ref().and_then(|live| Some((live, live.after.as_ref()?))) else {
            return Ok(Carrying { due, lost });
        };
        for (at, carry) in
            mapping.replacements.carries.iter().enumerate().filter(|(_, own)| own.source == live.shape.oid)
        {
            let Some(column) = step.shape.position_of(carry.target) else { continue };
            let relays = &mapping.replacements.relays;
            let is_read = |number: &i16| relays.may_write(step.id, ObjectId::column(carry.source, *number));
            let is_its_concern =
                !relays.events.contains(step.id) || !carry.converts() && carry.reads.iter().any(is_read);
            if is_its_concern && is_due(carry, column, step, live) {
                let value = match (&carry.value, &mapping.converter, live.position(carry.reads[0])) {
                    (CarriedValue::Copy(conversion), Some(converter), Some(read)) => {
                        let Some(value) = copied(conversion.as_ref(), &after[read], &**converter)? else { continue };
                        Some(value)
                    }
                    _ => None,
                };
                due.push((at, column, value));
            }
            lost.retain(|column| !carry.takes(*column));
        }
        Ok(Carrying { due, lost })
    }

    /// Accounts for what a later write put in dropped columns, and returns what is to be carried.
    pub fn later_write(&mut self, step: &Step, xid: Xid) -> Result<Carrying> {
        // Its table has been rebuilt, and the row's copy says what became of the data.
        if step.live.is_none() && self.schema_mapping.replacements.relays.sources.contains(step.id) {
            return Ok(Carrying::default());
        }
        let mut carrying = self.carrying(step)?;
        if carrying.is_due() && step.only_other_columns && self.has_look_alike(step)? {
            // A NULL that is not carried is lost too, since the old column would have got it.
            let live = step.live.as_ref().expect("a carry is due");
            let is_lost =
                |own: &&ObjectId| self.schema_mapping.wanted_schema.is_doomed(**own) && live.writes(own.2 as i16);
            carrying = Carrying { due: Vec::new(), lost: live.present.iter().filter(is_lost).copied().collect() };
        }
        self.drop_columns(step, &carrying.lost, xid).map(|()| carrying)
    }

    /// Whether the row has no key, and another differs from it at most in the dropped columns.
    fn has_look_alike(&mut self, step: &Step) -> Result<bool> {
        let Some(before) = step.before.as_ref().filter(|_| step.following == RowIdentity::Image) else {
            return Ok(false);
        };
        let key = self.tables.get(&step.shape.oid).map(|table| table.key(before, RowFate::Live));
        let followed = key.map(|key| self.store.ends(key)).transpose()?.flatten();
        let followed = followed.map_or(0, |(first, last)| if first == last { 1 } else { 2 });
        Ok(followed + self.duplicates.spares(step.shape.oid, before) > 1)
    }

    /// For a row that has just taken the step.
    pub fn carry(&mut self, (id, row): (u32, &mut Row), carrying: Carrying, step: &Step, xid: Xid) {
        let carries = &self.schema_mapping.clone().replacements.carries;
        row.carried.retain(|own| !step.changed().any(|column| column == own.column));
        for (at, column, value) in carrying.due {
            let image = step.live.as_ref().and_then(|live| live.after.as_ref());
            match value {
                _ if carries[at].fills() && !row.lacks(column) => continue,
                Some(value) => row.redirect(column, value, step.id, xid),
                None => self.await_value((id, row), (at, column), image, (step.id, xid)),
            }
            self.later_data.carried.entry(carries[at].target).or_default().insert(id);
        }
    }

    pub fn await_value(
        &mut self,
        (id, row): (u32, &mut Row),
        (carry, column): (usize, usize),
        live: Option<&Image>,
        (event, xid): (EventId, Xid),
    ) {
        let converts = self.schema_mapping.replacements.carries[carry].converts();
        row.carry(Carried { carry, column, converts, pending: live.cloned() }, event, xid);
        self.later_data.pending.insert(id);
    }

    pub fn drop_write(&mut self, object: ObjectId, xid: Xid, is_saved: bool) {
        let dropped_writes = self.later_data.dropped_writes.entry(object).or_default();
        dropped_writes.rows += 1;
        dropped_writes.is_lost |= !is_saved;
        if dropped_writes.xids.len() < 100 && dropped_writes.xids.last() != Some(&xid) {
            dropped_writes.xids.push(xid);
        }
    }

    fn drop_columns(&mut self, step: &Step, lost: &[ObjectId], xid: Xid) -> Result<()> {
        let mut is_saved = false;
        if let Some(live) = step.live.as_ref().filter(|_| !self.rules.saved.is_empty()) {
            // The row is saved under the key that it is going to have.
            let key = self.tables.get(&step.shape.oid).zip(step.before.as_ref());
            let row =
                key.map(|(table, before)| table.key(before, RowFate::Live)).map(|key| self.first(key)).transpose()?;
            let mut restored = Vec::new();
            for (_, row) in row.iter().flatten() {
                let kept = step.shape.key.iter().filter(|column| step.changed().all(|own| own != **column));
                restored.extend(kept.map(|column| (&step.shape.columns[*column].name, row.wanted(*column).clone())));
            }
            // A NULL is no conflict, and nor is what a sequence or a clock gave an insert. But either may have been meant.
            let (mapping, others) =
                (&self.schema_mapping, if step.before.is_some() { &live.present } else { &live.drawn });
            let is_lost = |column: &ObjectId| {
                mapping.wanted_schema.is_doomed(*column)
                    && live.writes(column.2 as i16)
                    && mapping.replacements.carries.iter().all(|carry| !carry.takes(*column))
            };
            let has_data = !lost.is_empty() || others.iter().any(is_lost);
            is_saved = self.save(step.leaves, live, (has_data, &restored), (step.id, xid))?;
        }
        lost.iter().for_each(|column| self.drop_write(*column, xid, is_saved));
        Ok(())
    }

    fn saved_table(&self, leaf: Oid) -> Option<SavedTable> {
        let source = SavedTable::source_of(&self.schema_mapping, leaf);
        self.rules.saved.iter().find(|saved| saved.source == source).cloned()
    }

    /// Keeps a saved row in step with its source, and begins one if it `has_data`. False if there is no table for it.
    pub fn save(
        &mut self,
        leaves: [Oid; 2],
        change: &LiveChange,
        (has_data, restored): (bool, &[(&String, Value)]),
        (event, xid): (EventId, Xid),
    ) -> Result<bool> {
        let picked = |saved: &SavedTable, image: &Image| -> Option<(Image, u128)> {
            let columns =
                saved.shape.columns.iter().map(|column| Some(image[change.shape.position(&column.name)?].clone()));
            let image: Image = columns.collect::<Option<_>>()?;
            let key = salted(digest(saved.key.iter().map(|at| &image[*at])), saved.shape.oid, RowFate::Live);
            Some((image, key))
        };
        let mut was_saved = false;
        if let Some((saved, before)) = self.saved_table(leaves[0]).zip(change.before.as_ref())
            && let Some((_, key)) = picked(&saved, before)
            && let Some((id, _)) = self.first(key)?
        {
            self.update(id, Row::finish)?;
            was_saved = true;
        }
        let Some(saved) = self.saved_table(leaves[1]) else { return Ok(false) };
        if has_data && !was_saved && change.after.is_none() {
            *self.later_data.unsaved_deletes.entry(saved.source).or_default() += 1;
        }
        let Some(after) = change.after.as_ref().filter(|_| has_data || was_saved) else { return Ok(true) };
        let Some((mut image, key)) = picked(&saved, after) else { return Ok(false) };
        for (name, value) in restored {
            saved.shape.position(name).into_iter().for_each(|at| image[at] = value.clone());
        }
        let id = self.store.allocate();
        let table = saved.shape.oid;
        self.tables
            .entry(table)
            .or_insert_with(|| FollowedTable::new(&saved.shape, RowIdentity::Image))
            .rows
            .insert(id);
        self.store.save(id, &Row::to_insert(table, image, event, xid))?;
        self.store.push(key, id)?;
        self.dirty.insert(id);
        Ok(true)
    }

    /// A kept TRUNCATE has taken the later data of a whole table.
    pub fn forget_saved(&mut self, table: Oid) -> Result<()> {
        let saved = self.rules.saved.iter().find(|saved| saved.source == table);
        let rows =
            saved.and_then(|saved| self.tables.get_mut(&saved.shape.oid)).map(|own| std::mem::take(&mut own.rows));
        rows.iter().flatten().try_for_each(|id| self.update(id, Row::finish))
    }
}
