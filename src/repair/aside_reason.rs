//! Why a change is set aside.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum SetAsideKind {
    RowMissing,
    TableMissing,
    /// The rest of the change was applied.
    ColumnMissing,
    Constraint,
    /// The target raised an error.
    Rejected,
    /// It builds on a row that was set aside, or that is another row in the target.
    Dependent,
    /// What it would have done without the work that was left out cannot be told.
    Unknowable,
    /// A schema change.
    Schema,
    /// Another part of its transaction did not fit.
    Transaction,
    /// The other side of a two-way pair has changed the row too.
    Collision,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct SetAsideReason {
    pub kind: SetAsideKind,
    /// The source's table, or the command.
    pub object: String,
    pub reason: String,
}

impl SetAsideReason {
    pub fn new(kind: SetAsideKind, object: &str, reason: impl Into<String>) -> Self {
        Self { kind, object: object.to_owned(), reason: reason.into() }
    }
}
