//! What `doctor` and `status` find wrong or risky.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::capture::BEFOREHAND;
use crate::error::{Error, Problem};
use crate::model::Outcome;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Diagnosis {
    /// `failed` if there is a problem.
    pub outcome: Outcome,
    pub problems: Vec<Problem>,
    pub warnings: Vec<Problem>,
    /// What to know beforehand, although nothing is wrong.
    #[serde(default)]
    pub notes: Vec<String>,
}

impl Default for Diagnosis {
    fn default() -> Self {
        Self {
            outcome: Outcome::Complete,
            problems: Vec::new(),
            warnings: Vec::new(),
            notes: BEFOREHAND.map(String::from).into(),
        }
    }
}

impl Diagnosis {
    pub fn add(&mut self, problems: impl IntoIterator<Item = Problem>) {
        self.problems.extend(problems);
        self.outcome = if self.problems.is_empty() { Outcome::Complete } else { Outcome::Failed };
    }

    pub fn fail(&mut self, error: Error) {
        self.add([*error.problem]);
    }

    pub fn warn(&mut self, error: Error) {
        self.warnings.push(*error.problem);
    }
}
