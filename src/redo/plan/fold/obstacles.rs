//! What keeps a change, or some of its values, out of the target before the target is even asked.

use super::{Context, Mode, RedoFold};
use crate::model::{Op, Transaction};
use crate::redo::plan::binding::{Binding, Route};
use crate::redo::plan::row::{Disposition, Row};
use crate::repair::{SetAsideKind, SetAsideReason, is_stand_in};
use crate::rows::Step;

impl RedoFold {
    /// Why a change that is to be applied cannot be.
    pub fn obstacle(
        &self,
        cx: &Context,
        binding: &Binding,
        step: &Step,
        txn: &Transaction,
        row: Option<&Row>,
    ) -> Option<SetAsideReason> {
        let because = |kind, why: &str| Some(SetAsideReason::new(kind, &step.shape.name, why));
        let target_table = binding.target_table();
        if let Route::SetAside(reason) = &binding.route {
            return Some(reason.clone());
        } else if (self.mode == Mode::Past || cx.peer_writes.is_some())
            && target_table.iter().flat_map(|target_table| &target_table.feeds).flat_map(|feed| feed.sources()).any(
                |column| {
                    let after = step.after.as_ref().map(|after| &after[column]);
                    after.is_some_and(is_stand_in) && after != step.before.as_ref().map(|before| &before[column])
                },
            )
        {
            return because(SetAsideKind::Unknowable, "a value of it cannot be carried through a later schema change");
        } else if step.before.is_none() {
            let moved = self.doubtful_move.is_some_and(|delete| delete + 1 == step.id);
            let why = "it may be a row that moved, with values that were left out";
            return if moved { because(SetAsideKind::Unknowable, why) } else { None };
        } else if let Some(reason) = target_table.and_then(|target_table| target_table.blind.as_ref()) {
            return Some(reason.clone());
        } else if cx.diverged.lost.contains(&step.leaves[0]) {
            return because(
                SetAsideKind::Unknowable,
                "the rows that differ in the target could not be followed through a schema change, or through discarded history",
            );
        }
        let row = row?;
        let cascading = || step.cascading_columns(cx.shapes.view.catalog(), txn);
        match step.op() {
            _ if row.held => because(SetAsideKind::Dependent, "the insert of its row was set aside"),
            Op::Delete if step.maybe_moved && row.differs_in(|_| true) => {
                because(SetAsideKind::Unknowable, "it may be a row that moved, with values that were left out")
            }
            Op::Delete if row.differs_in(|column| cascading().contains(&column)) => {
                because(SetAsideKind::Unknowable, "a cascade may have deleted it through a reference that was left out")
            }
            _ if row.unborn && row.differs_in(|column| binding.source.key.contains(&column)) => {
                because(SetAsideKind::Unknowable, "work that was left out inserted its row, and changed its key")
            }
            Op::Update if self.is_absent(binding, row) => {
                because(SetAsideKind::RowMissing, "the target has no such row")
            }
            _ => None,
        }
    }

    /// Without a key, no row of the target can stand for one that skipped work inserted.
    pub fn is_absent(&self, binding: &Binding, row: &Row) -> bool {
        let by_key = binding
            .target_table()
            .is_none_or(|target_table| !target_table.shape.key.is_empty() || !binding.source.key.is_empty());
        row.unborn && (row.displaced || !by_key && self.mode == Mode::Live)
    }

    /// Sets aside the values for which the target has no column. The rest of the change goes ahead.
    pub fn leave_lacking(
        &mut self,
        binding: &Binding,
        step: &Step,
        whole: Disposition,
        cells: &mut [(usize, Disposition)],
    ) {
        let Some((target_table, after)) = binding.target_table().zip(step.after.as_ref()) else { return };
        for (at, unasked) in &target_table.lacking {
            let cell =
                cells.iter_mut().find(|(column, disposition)| column == at && *disposition == Disposition::Apply);
            let inserts = step.before.is_none() && whole == Disposition::Apply;
            let is_data = inserts
                && after[*at].as_ref().zip(unasked.as_ref()).is_some_and(|(value, unasked)| !unasked.contains(value));
            if cell.map(|(_, disposition)| *disposition = Disposition::Aside).is_some() || is_data {
                let column = &step.shape.columns[*at];
                let why = format!("the target has no column {}; the other columns were written", column.name);
                self.set_aside(&SetAsideReason::new(SetAsideKind::ColumnMissing, &step.shape.name, why))
                    .insert_cell(step.id, column.number);
            }
        }
    }
}
