//! Damaged rows that a later transaction deletes and inserts again, as when it moves them to a new partition.

use super::fold::UndoFold;
use super::row::{Row, RowFate};
use crate::error::Result;
use crate::model::Xid;
use crate::repair::{Conflict, ConflictKind, EventClass};
use crate::rows::Step;
use crate::spill::RowId;

impl UndoFold {
    /// The damaged row that this transaction has deleted under the key which the step gives a row, and where it is queued.
    fn departed(&mut self, step: &Step, xid: Xid) -> Result<Option<(u128, RowId, Row)>> {
        let Some((table, after)) = self.tables.get(&step.shape.oid).zip(step.after.as_ref()) else { return Ok(None) };
        let key = table.key(after, RowFate::Finished);
        while let Some((id, _)) = self.store.ends(key)? {
            let row = self.store.load(id)?;
            if row.last_xid == xid && row.fate == RowFate::Finished {
                return Ok(Some((key, id, row)));
            }
            self.store.pop(key)?;
        }
        Ok(None)
    }

    /// The last of many deletes and the first of as many inserts can look like an UPDATE that moves one row.
    pub fn is_false_move(&mut self, step: &Step, xid: Xid) -> Result<bool> {
        let may_be = step.arrival.is_some() && step.before != step.after;
        Ok(may_be && self.departed(step, xid)?.is_some_and(|(.., row)| Some(&row.image) == step.after.as_ref()))
    }

    /// Returns whether a kept insert is such a row in another partition. In the same one, it may as well be a new row that
    /// is meant to have those values, which is a conflict.
    pub fn rejoin(&mut self, step: &Step, xid: Xid) -> Result<bool> {
        let Some(((key, id, mut row), after)) = self.departed(step, xid)?.zip(step.after.as_ref()) else {
            return Ok(false);
        };
        self.store.pop(key)?;
        if row.image == *after && row.leaf != step.leaf {
            row.arrive_in(step.leaf);
            return self.land(id, row, None, step, EventClass::Kept).map(|()| true);
        }
        if row.passes_damage_to(after) {
            let conflict = Conflict { later: vec![xid], ..Conflict::new(ConflictKind::InsertedAgain) };
            self.update(id, |row| row.obstruct(conflict))?;
        }
        Ok(false)
    }
}
