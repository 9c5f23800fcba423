//! What an undo is asked to do.

use crate::jobs::PlanRequest;
use crate::repair::Rule;
use crate::select::Selected;

/// A plan, as the engine needs it.
#[derive(Clone)]
pub struct UndoSpec {
    pub plan: String,
    pub request: PlanRequest,
    pub selected: Selected,
    pub rules: Vec<Rule>,
    /// The connection string of `from_copy`.
    pub backup: Option<String>,
}
