//! What an undo is asked to do.

use crate::jobs::PlanRequest;
use crate::select::Selected;

/// A plan, as the engine needs it.
pub struct UndoSpec {
    pub plan: String,
    pub request: PlanRequest,
    pub selected: Selected,
    /// The connection string of `from_copy`.
    pub backup: Option<String>,
}
