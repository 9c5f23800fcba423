//! What a rehearsal reports.

use serde::Serialize;

use crate::apply::TableLock;
use crate::error::Problem;
use crate::model::Outcome;

#[derive(Default, Serialize)]
pub struct Rehearsal {
    pub outcome: Outcome,
    /// The first reason why it did not pass.
    pub error: Option<Problem>,
    pub database: String,
    /// Null if it did not get that far.
    pub reversible: Option<bool>,
    pub migration: Option<Step>,
    pub traffic: Option<Step>,
    pub down: Option<Step>,
    pub undo: Option<UndoStep>,
    pub destroyed: Vec<Finding>,
    pub locks: Vec<Lock>,
    /// How the database differed from what it should have been after the rollback.
    pub differences: Vec<Finding>,
    /// How it still differs from its start, after a rehearsal that failed. Null if that is not known.
    pub left_behind: Option<Vec<Finding>>,
    pub empty_tables: Vec<String>,
    /// Where the traffic wrote over the migration, so that some of the result could not be checked.
    pub unproven_tables: Vec<String>,
    /// One for each thing that was asked of the migration.
    pub checks: Vec<Check>,
    pub warnings: Vec<String>,
}

/// A command that was run, and what it committed.
#[derive(Clone, Default, Serialize)]
pub struct Step {
    pub milliseconds: u64,
    pub transactions: u64,
    pub rows: u64,
    /// Its schema changes and truncates.
    pub commands: Vec<String>,
}

#[derive(Serialize)]
pub struct UndoStep {
    /// Preview and execute together.
    pub milliseconds: u64,
    pub preview_milliseconds: u64,
    pub lock_milliseconds: u64,
    pub rows: u64,
    pub steps: Vec<String>,
    pub locks: Vec<TableLock>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FindingKind {
    TableDropped,
    ColumnDropped,
    RowsDeleted,
    ValuesOverwritten,
    Missing,
    Extra,
    Changed,
    SequenceBehind,
    RowsMissing,
    RowsExtra,
    ValuesDiffer,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub object: String,
    pub detail: String,
    /// Of rows or values.
    pub count: Option<u64>,
    /// A few of the rows, as `(id)=(7)`.
    pub keys: Vec<String>,
}

impl Finding {
    pub fn describe(&self) -> String {
        let keys = if self.keys.is_empty() { String::new() } else { format!(", such as {}", self.keys.join(" ")) };
        format!("{}: {}{keys}", self.object, self.detail)
    }
}

#[derive(Serialize)]
pub struct Lock {
    pub table: String,
    /// As LOCK TABLE has it, or `ROW` for the locks of updates and deletes.
    pub mode: &'static str,
    /// What has to wait for it, in words.
    pub blocks: String,
    /// The longest that one transaction held it. Null if that was too short to be seen.
    pub milliseconds: Option<u64>,
    pub rewritten: bool,
}

#[derive(Serialize)]
pub struct Check {
    /// `migration`, `traffic`, `down`, `reversible`, `data-loss`, `no-change` or `rehearsal`.
    pub name: &'static str,
    /// `refused` is a finding about the migration, and `failed` means that there could be none.
    pub outcome: Outcome,
    pub error: Option<Problem>,
}
