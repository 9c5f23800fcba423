//! What an undo is asked to do.

use crate::error::Result;
use crate::jobs::PlanRequest;
use crate::model::connection_string::without_password;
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

impl UndoSpec {
    /// A request like its own, with the backup as an operator would give it.
    pub fn as_typed(&self, request: PlanRequest) -> Result<PlanRequest> {
        let bare = |url: &String| without_password(url).map(|bare| bare.unwrap_or(url.clone()));
        Ok(PlanRequest { from_copy: self.backup.as_ref().map(bare).transpose()?, ..request })
    }
}
