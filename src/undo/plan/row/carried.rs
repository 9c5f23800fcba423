//! Values that a row is to get from later writes which did not go to it, or not to those columns.

use serde::{Deserialize, Serialize};

use super::{Row, RowFate};
use crate::model::{EventId, Image, Oid, Value, Xid};
use crate::repair::delta::are_alike;
use crate::repair::{BLANK, ConflictKind, Policy, UNSEEN};

#[derive(Serialize, Deserialize)]
pub struct Carried {
    /// By its place among the plan's carries.
    pub carry: usize,
    pub column: usize,
    /// The write that it rests on is void once the selected work converts the column.
    pub converts: bool,
    /// The live row to evaluate the expression on, until a server has.
    pub pending: Option<Image>,
}

impl Row {
    /// One that the undo is to insert, although the selection never deleted it.
    pub fn to_insert(table: Oid, image: Image, id: EventId, xid: Xid) -> Self {
        Self { table, leaf: table, image, fate: RowFate::Deleted, selected: Some((id, xid)), ..Self::default() }
    }

    /// Later work has deleted the row that stood for it.
    pub fn remove(&mut self, id: EventId, xid: Xid) {
        self.conflicts.clear();
        self.carried.clear();
        self.removing = true;
        self.selected.get_or_insert((id, xid));
    }

    /// An earlier undo is about to write later data, so not all that it gives a hidden cell is what had been there.
    pub fn distrust_undo(&mut self) {
        for cell in self.cells.iter_mut().filter(|cell| cell.damaged && cell.base == Some(UNSEEN)) {
            cell.base = Some(cell.wanted.clone());
        }
    }

    pub fn lacks(&self, column: usize) -> bool {
        [None, BLANK].contains(self.wanted(column)) || self.carried.iter().any(|own| own.column == column)
    }

    pub fn carry(&mut self, carried: Carried, id: EventId, xid: Xid) {
        self.carried.retain(|own| own.column != carried.column);
        self.carried.push(carried);
        self.selected.get_or_insert((id, xid));
    }

    pub fn take_answer(&mut self, carry: usize, value: Value) {
        let Some((own, (id, xid))) = self.carried.iter_mut().find(|own| own.carry == carry).zip(self.selected) else {
            return;
        };
        own.pending = None;
        let column = own.column;
        self.redirect(column, value, id, xid);
    }

    /// Later work has changed the cell from `before` in the row that stood for this one.
    pub fn follow(&mut self, column: usize, [before, after]: [Value; 2], (id, xid): (EventId, Xid), policy: Policy) {
        let is_damaged = !are_alike(self.wanted(column), &before);
        if is_damaged {
            self.conflict_on(ConflictKind::CellChanged, column).involve(xid);
        }
        if !is_damaged || policy != Policy::Overwrite {
            self.redirect(column, after, id, xid);
        }
    }
}
