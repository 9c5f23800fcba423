//! Takes the values of discarded work out of plans and jobs. What was run, and how it ended, stays for good.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};

use super::Retention;
use super::holds::Hold;
use crate::error::Result;
use crate::jobs::{Evaluation, JobState};
use crate::journal::View;

/// Returns whether it had any.
fn scrub(evaluation: &mut Evaluation) -> bool {
    let mappings = evaluation.renumbered.iter_mut().map(|table| std::mem::take(&mut table.mapping).len());
    mappings.sum::<usize>() + evaluation.sample.drain(..).count() + evaluation.conflicts.sample.drain(..).count() > 0
}

impl Retention {
    pub fn expire_records(&self, view: &View, before: DateTime<Utc>, holds: &[Hold]) -> Result<()> {
        let mut expired = BTreeSet::new();
        let mut unrun = BTreeSet::new();
        // The newest stays, so that its id is not given out again.
        for (at, id) in self.redos.plans.files.ids(None)?.into_iter().enumerate() {
            let mut plan = self.redos.plans.get(&id)?;
            let is_old = plan.created_at < before && holds.iter().all(|hold| hold.plan.as_ref() != Some(&id));
            if !is_old && plan.selected.first_lsn.is_none_or(|lsn| lsn >= view.horizon().lsn) {
                continue;
            }
            self.redos.plans.files.remove(&id, &["changes", "conflicts"])?;
            if scrub(&mut plan.evaluation) {
                self.redos.plans.files.save(&id, "json", &plan)?;
            }
            unrun.extend((is_old && at > 0).then(|| id.clone()));
            expired.insert(id);
        }
        for id in self.redos.jobs.files.ids(None)? {
            let mut job = self.redos.jobs.get(&id)?;
            job.plan.as_ref().inspect(|plan| _ = unrun.remove(*plan));
            if job.state != JobState::Running && job.plan.as_ref().is_some_and(|plan| expired.contains(plan)) {
                self.redos.jobs.files.remove(&id, &["conflicts"])?;
                if scrub(&mut job.evaluation) {
                    self.redos.jobs.files.save(&id, "json", &job)?;
                }
            }
        }
        unrun.iter().try_for_each(|id| {
            self.redos.plans.files.remove(id, &["json", "selection", "backup", "redo", "repair", "rows"])
        })
    }
}
