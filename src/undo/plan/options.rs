//! How an undo settles what later work wrote, table by table and column by column.

use rustc_hash::{FxHashMap, FxHashSet};

use super::renumber::Renumbering;
use crate::model::{Oid, Value};
use crate::repair::{Policy, merge};
use crate::rows::{SavedTable, Step};
use crate::select::Rules;

#[derive(Clone, Default)]
pub struct ConflictOptions {
    /// For the tables that have none of their own.
    pub policy: Policy,
    pub table_policies: FxHashMap<Oid, Policy>,
    pub schema_policy: Policy,
    /// The standing rules, with the request's own delta and merge columns.
    pub standing: Rules,
    /// The tables whose conflicts go to a resolver first.
    pub resolved: FxHashSet<Oid>,
    pub renumbering: Renumbering,
    /// Empty without `--save-later`.
    pub saved: Vec<SavedTable>,
}

fn column_of(step: &Step, column: usize) -> (Oid, i16) {
    (step.shape.oid, step.shape.columns[column].number)
}

impl ConflictOptions {
    pub fn policy_of(&self, table: Oid) -> Policy {
        self.table_policies.get(&table).copied().unwrap_or(self.policy)
    }

    pub fn any(&self, is_it: impl Fn(Policy) -> bool) -> bool {
        self.table_policies.values().chain([&self.policy, &self.schema_policy]).any(|policy| is_it(*policy))
    }

    pub fn cascades(&self) -> bool {
        self.any(|policy| policy == Policy::Cascade)
    }

    pub fn is_delta(&self, step: &Step, column: usize) -> bool {
        self.standing.deltas.contains(&column_of(step, column))
    }

    pub fn is_touched(&self, step: &Step, column: usize) -> bool {
        self.standing.touched.contains(&column_of(step, column))
    }

    /// For a merge column, what a step's update makes of its undamaged value.
    pub fn merged(&self, step: &Step, column: usize, wanted: &Value) -> Option<Value> {
        let (before, after) = step.before.as_ref().zip(step.after.as_ref())?;
        let sides = [wanted, &before[column], &after[column]];
        let is_merged = self.standing.merges.contains(&column_of(step, column));
        is_merged.then(|| merge(&step.shape.columns[column], step.shape.encoding, sides))?
    }
}
