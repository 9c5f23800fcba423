//! What keeps a change, or some of its values, out of the target before the target is even asked.

use super::{Context, Fold, Mode};
use crate::model::{Op, Transaction};
use crate::redo::plan::binding::{Binding, Route};
use crate::redo::plan::row::{Lot, Row};
use crate::repair::{Misfit, Reason, is_stand_in};
use crate::rows::Step;

impl Fold {
    /// Why a change that is to be applied cannot be.
    pub fn obstacle(
        &self,
        cx: &Context,
        binding: &Binding,
        step: &Step,
        txn: &Transaction,
        row: Option<&Row>,
    ) -> Option<Reason> {
        let because = |kind, why: &str| Some(Reason::new(kind, &step.shape.name, why));
        let landing = binding.landing();
        if let Route::Misfit(reason) = &binding.route {
            return Some(reason.clone());
        } else if (self.mode == Mode::Past || cx.rivals.is_some())
            && landing.iter().flat_map(|landing| &landing.feeds).flat_map(|feed| feed.sources()).any(|column| {
                let after = step.after.as_ref().map(|after| &after[column]);
                after.is_some_and(is_stand_in) && after != step.before.as_ref().map(|before| &before[column])
            })
        {
            return because(Misfit::Unknowable, "a value of it cannot be carried through a later schema change");
        } else if step.before.is_none() {
            let moved = self.doubtful_move.is_some_and(|delete| delete + 1 == step.id);
            return because(Misfit::Unknowable, "it may be a row that moved, with values that were left out")
                .filter(|_| moved);
        } else if let Some(reason) = landing.and_then(|landing| landing.blind.as_ref()) {
            return Some(reason.clone());
        } else if cx.strays.lost.contains(&step.leaves[0]) {
            return because(
                Misfit::Unknowable,
                "the rows that differ in the target could not be followed through a schema change, or through discarded history",
            );
        }
        let row = row?;
        let cascading = || step.cascading_columns(cx.shapes.view.catalog(), txn);
        match step.op() {
            _ if row.held => because(Misfit::Dependent, "the insert of its row was set aside"),
            Op::Delete if step.maybe_moved && row.differs_in(|_| true) => {
                because(Misfit::Unknowable, "it may be a row that moved, with values that were left out")
            }
            Op::Delete if row.differs_in(|column| cascading().contains(&column)) => {
                because(Misfit::Unknowable, "a cascade may have deleted it through a reference that was left out")
            }
            _ if row.unborn && row.differs_in(|column| binding.source.key.contains(&column)) => {
                because(Misfit::Unknowable, "work that was left out inserted its row, and changed its key")
            }
            Op::Update if self.is_absent(binding, row) => because(Misfit::RowMissing, "the target has no such row"),
            _ => None,
        }
    }

    /// Without a key, no row of the target can stand for one that skipped work inserted.
    pub fn is_absent(&self, binding: &Binding, row: &Row) -> bool {
        let by_key =
            binding.landing().is_none_or(|landing| !landing.shape.key.is_empty() || !binding.source.key.is_empty());
        row.unborn && (row.displaced || !by_key && self.mode == Mode::Live)
    }

    /// Sets aside the values for which the target has no column. The rest of the change goes ahead.
    pub fn leave_lacking(&mut self, binding: &Binding, step: &Step, whole: Lot, cells: &mut [(usize, Lot)]) {
        let Some((landing, after)) = binding.landing().zip(step.after.as_ref()) else { return };
        for (at, unasked) in &landing.lacking {
            let cell = cells.iter_mut().find(|(column, lot)| column == at && *lot == Lot::Apply);
            let inserts = step.before.is_none() && whole == Lot::Apply;
            let is_data = inserts
                && after[*at].as_ref().zip(unasked.as_ref()).is_some_and(|(value, unasked)| !unasked.contains(value));
            if cell.map(|(_, lot)| *lot = Lot::Aside).is_some() || is_data {
                let column = &step.shape.columns[*at];
                let why = format!("the target has no column {}; the other columns were written", column.name);
                self.set_aside(&Reason::new(Misfit::ColumnMissing, &step.shape.name, why))
                    .insert_cell(step.id, column.number);
            }
        }
    }
}
