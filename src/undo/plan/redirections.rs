//! Later writes that would have gone elsewhere, or held other keys, had the selected work never run.

use super::fold::UndoFold;
use super::followed_table::FollowedTable;
use super::row::Row;
use crate::error::Result;
use crate::model::{Value, Xid};
use crate::repair::EventClass;
use crate::rows::{Step, TableShapes};

impl UndoFold {
    /// The values that a kept step would have written instead, by their columns.
    pub fn redirections(&mut self, step: &Step) -> Result<Vec<(usize, Value)>> {
        let mut found = self.moved_keys.redirections(step, &mut self.store)?;
        let Some(after) = &step.after else { return Ok(found) };
        let (shape, replacements) = (&step.shape, &self.schema_mapping.replacements);
        for trade in replacements.trades.of(shape.oid, step.id).filter(|_| step.before.is_none()) {
            let places = shape.position_of(trade.holder).zip(shape.position_of(trade.owner));
            found.extend(places.map(|(holder, owner)| (owner, after[holder].clone())));
        }
        for child in replacements.keys.children_in(shape.oid) {
            let is_written = |at: &usize| step.before.as_ref().is_none_or(|before| before[*at] != after[*at]);
            if let Some(at) = shape.position_of(child).filter(is_written) {
                let old = replacements.keys.old_value(child, step.id, &after[at])?;
                found.extend(old.filter(|old| *old != after[at]).map(|old| (at, old)));
            }
        }
        self.is_redirected |= !found.is_empty();
        Ok(found)
    }

    /// Returns whether a kept insert went to a table under another's name. It then moves to that one: it counts as inserted by the
    /// selection here, and as deleted by it there.
    pub fn follow_table_name(&mut self, shapes: &TableShapes, insert: &Step, xid: Xid) -> Result<bool> {
        let mut trades = shapes.schema_mapping.replacements.trades.of(insert.shape.oid, insert.id);
        let Some(owner) = trades.find_map(|trade| shapes.family(trade.owner.as_relation()?)) else { return Ok(false) };
        let delete = Step {
            shape: owner.shape.clone(),
            following: owner.following_from(self.classes.start),
            leaves: [owner.shape.oid; 2],
            leaf: owner.shape.oid,
            before: insert.after.clone(),
            after: None,
            ..insert.clone()
        };
        for step in [insert, &delete] {
            self.tables.entry(step.shape.oid).or_insert_with(|| FollowedTable::new(&step.shape, step.following));
            let mut row = Row::first_seen(step, EventClass::Selected);
            row.apply(step, xid, EventClass::Selected, &self.classes, &self.rules);
            let id = self.store.allocate();
            self.land(id, row, None, step, EventClass::Selected)?;
        }
        self.is_redirected = true;
        Ok(true)
    }
}
