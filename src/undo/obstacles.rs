//! Puts what the server found in the repairs' way back on their rows, and lets the policy answer.

use std::collections::{BTreeMap, BTreeSet};

use roaring::RoaringBitmap;

use super::evaluate::{UndoSession, doubts_about};
use super::plan::{ParentHistory, find_later_changes};
use crate::apply::Violation;
use crate::error::{Code, Error, Result};
use crate::model::{Oid, Xid};
use crate::repair::{Conflict, ConflictKind, ForeignKey, Policy};
use crate::spill::RowId;

impl UndoSession<'_> {
    fn obstruct(&mut self, id: RowId, conflict: Conflict) -> Result<bool> {
        let new = !self.fold.row(id)?.has_obstacle(&conflict);
        if new {
            self.fold.update(id, |row| row.obstruct(conflict))?;
        }
        Ok(new)
    }

    /// Returns whether any of the rows was not known to differ.
    pub fn mark_differing(&mut self, rows: &RoaringBitmap) -> Result<bool> {
        rows.iter().try_fold(false, |new, id| Ok(self.obstruct(id, Conflict::new(ConflictKind::RowDiffers))? || new))
    }

    /// Checks the staged repairs, and lets the policy answer. Returns whether another pass is needed.
    pub fn examine(&mut self, parent_lock: &'static str) -> Result<bool> {
        let policy = self.fold.rules.policy;
        let violations = self.stage.violations(&self.session, self.view.catalog(), parent_lock)?;
        let orphans = self.orphans()?;
        let standing = !violations.is_empty() || !orphans.is_empty();
        if standing && self.batch.is_some() {
            // A batch sees only its own rows. Whether this is a conflict takes the whole plan to tell.
            return Err(Error::stale("later writes keep raising new conflicts"));
        }
        let mut new = false;
        let mut grown = false;
        for violation in violations {
            let (found, displaced) = self.record(violation)?;
            new = new || found;
            grown = grown || displaced;
        }
        for (id, conflict) in orphans {
            new |= self.obstruct(id, conflict)?;
        }
        if self.fold.rules.cascades() && !new {
            grown = self.cascade()?;
        }
        if grown && self.batch.is_some() {
            return Err(Error::stale("new transactions keep depending on the selection"));
        } else if grown {
            self.fold.restart();
            self.doubts = doubts_about(&self.view, &self.fold);
            self.stage.clear();
            self.parent_history = None;
            self.fold_on()?;
        } else if standing && !new && self.stage.open.is_empty() {
            return Err(Error::refused(
                Code::Constraint,
                format!("{} cannot keep every constraint whole", policy.name()),
            )
            .hint("preview with --on-conflict abort to see the rows, and leave them out with --except"));
        }
        Ok(new || grown)
    }

    fn orphans(&mut self) -> Result<Vec<(RowId, Conflict)>> {
        if self.batch.is_none() {
            let mut links = self.stage.links(self.view.catalog());
            links.extend(ForeignKey::restored(&self.fold.shapes(&self.view)));
            // Those keys are the later rows' own, and mean nothing to an old child.
            links.retain(|link| !self.fold.renumbering.concerns(link.parent));
            if self.parent_history.as_ref().is_none_or(|(known, _)| *known < links.len()) {
                self.parent_history =
                    Some((links.len(), ParentHistory::new(links, self.fold.classes.start, &self.undos.scratch)));
            }
        }
        let rows = self.batch.clone().unwrap_or_else(|| self.fold.all_rows());
        self.parent_history
            .as_mut()
            .map_or(Ok(Vec::new()), |(_, parent_history)| parent_history.orphans(&self.view, &mut self.fold, &rows))
    }

    /// Puts a violation on its rows, with the later transactions behind it. Returns whether it was new, and whether
    /// `overwrite` added to the selection.
    fn record(&mut self, violation: Violation) -> Result<(bool, bool)> {
        let clues: Vec<_> = violation.clues.iter().map(|(_, clue)| clue).collect();
        let mut later: BTreeMap<RowId, Conflict> = BTreeMap::new();
        let mut displaced = false;
        // After a TRUNCATE the row that has an old key is a stranger, and its children are not the old row's.
        let is_reused = |table: Oid| {
            self.fold.tables.get(&table).is_some_and(|followed| followed.emptied)
                && self.stage.tables[&table].metadata.is_referenced()
        };
        let takes_key = violation.on_key
            && clues.first().is_some_and(|clue| {
                self.fold.rules.policy_of(clue.table) == Policy::Overwrite && !is_reused(clue.table)
            });
        for ((id, clue), mut later_changes) in
            violation.clues.iter().zip(find_later_changes(&self.view, &self.fold, &clues)?)
        {
            // Any number of children can refer to a row, but only the last to take a value holds it.
            if violation.conflict.kind != ConflictKind::StillReferenced {
                later_changes.drain(..later_changes.len().saturating_sub(1));
            }
            let conflict = later.entry(*id).or_insert_with(|| violation.conflict.clone());
            for later_change in later_changes {
                conflict.later.extend((conflict.later.len() < 10_000).then_some(later_change.xid));
                if takes_key {
                    self.fold.classes.select(&later_change.work);
                    self.displaced.push((
                        clue.table,
                        conflict.clone(),
                        self.fold.row(*id)?.undamaged().unwrap_or_default(),
                    ));
                    displaced = true;
                }
            }
        }
        let mut new = false;
        for id in &violation.rows {
            let mut conflict = later.remove(&id).unwrap_or_else(|| violation.conflict.clone());
            if conflict.later.is_empty() {
                conflict.later = self.fold.row(id)?.writers(&conflict.columns).collect();
            }
            new |= self.obstruct(id, conflict)?;
        }
        Ok((new, displaced))
    }

    /// Adds the later transactions behind the open conflicts to the selection. Returns whether there were any.
    fn cascade(&mut self) -> Result<bool> {
        let mut xids: BTreeSet<Xid> = BTreeSet::new();
        if self.fold.rules.schema_policy == Policy::Cascade {
            xids.extend(self.doubts.found(&self.view).0.into_values().flat_map(|evidence| evidence.xids));
        }
        for id in &self.stage.open {
            let mut row = self.fold.row(id)?;
            if self.fold.rules.policy_of(row.table) == Policy::Cascade {
                xids.extend(row.row_repair(Policy::Cascade).open_conflicts().flat_map(|conflict| &conflict.later));
            }
        }
        let mut grown = false;
        for entry in self
            .view
            .entries(crate::journal::Window::from_event(self.fold.classes.start))?
            .take_while(|_| !xids.is_empty())
        {
            let txn = entry?.txn;
            grown |= xids.contains(&txn.xid) && self.fold.cascade(&self.view, &txn);
        }
        Ok(grown)
    }
}
