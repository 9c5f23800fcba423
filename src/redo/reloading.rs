//! Replaces the rows of a table that was unlogged, once the command that ends that time has been replayed.

use super::plan::fold::TargetCatalog;
use super::plan::{LaterCopy, Ledger, Route, UnloggedTime};
use super::replay::{Replay, Work};
use crate::error::Result;
use crate::model::{EventId, Oid, Transaction};

impl Replay<'_> {
    /// Does nothing unless such a time ends for the table at this event.
    pub fn reload(&mut self, txn: &Transaction, (table, at): (Oid, EventId), ledger: &mut Ledger) -> Result<()> {
        let latest = self.source.latest.clone();
        let Some(time) = UnloggedTime::all(latest.catalog().versions(table)).find(|time| time.end.since == at) else {
            return Ok(());
        };
        if !self.options.extent(&self.options.standing_groups(&latest)?).includes(&latest, table) {
            return Ok(());
        }
        time.check(&latest, &ledger.unapplied())?;
        let shape = self.source.shapes.shape(self.source.shapes.root(table)).expect("it is protected");
        let binding = self.binder(ledger, None).binding(&shape, table)?;
        match &binding.route {
            Route::Table(target) if target.lacking.is_empty() && target.shape.untouched_columns.is_empty() => {}
            _ => return Err(time.refusal("the target does not have it with the same columns")),
        }
        let needed: Vec<bool> = shape.columns.iter().map(|column| !column.generated).collect();
        let found = self.await_copy(table, txn)?;
        let copy = found.as_ref().map(|(copy, view)| {
            LaterCopy::new(view, copy.clone(), view.catalog().versions_from(table, at), &shape, &needed)
        });
        let Some(copy) = copy.transpose()?.flatten() else {
            return Err(time.refusal("there is none, or the table was emptied or altered before it was taken"));
        };
        self.truncate(txn, &[table], ledger)?;
        self.apply(&Work::Values { at, binding: &binding, leaf: table, copy: &copy, columns: None }, ledger).map(drop)
    }
}
