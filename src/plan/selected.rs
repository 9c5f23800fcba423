//! The work that an undo selects. It is fixed when the plan is made.

use std::{collections::BTreeSet, ops::ControlFlow};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::filter::{Filter, Selector};
use super::roles::Roles;
use super::scan::{Detail, Hit, Predicates};
use super::steps::Item;
use crate::error::{Error, Result};
use crate::journal::View;
use crate::model::{Catalog, ChangeSet, Lsn, Mark, Note, Oid, Transaction, Xid, any_within, words};

const XIDS_KEPT: usize = 10_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Selected {
    pub changes: ChangeSet,
    /// The top tables whose rows they change.
    pub tables: BTreeSet<Oid>,
    pub transactions: u64,
    /// The first of them, up to a limit.
    pub xids: Vec<Xid>,
    pub first: Option<(Lsn, DateTime<Utc>)>,
    pub last: Option<(Lsn, DateTime<Utc>)>,
    pub warnings: Vec<String>,
}

/// Names an event that an undo cannot reverse.
pub fn irreversible(catalog: &Catalog, note: &Note) -> Option<String> {
    match note {
        Note::Truncate(tables) => {
            Some(format!("TRUNCATE {}", words::list(tables.iter().map(|table| catalog.name(*table)))))
        }
        Note::Schema(change) => {
            change.command.as_ref().filter(|command| !command.is_refresh()).map(|command| command.describe())
        }
        Note::Undo(_) => None,
    }
}

impl Selected {
    pub fn find(view: &View, selector: &Selector, predicates: &mut dyn Predicates) -> Result<Self> {
        let catalog = view.catalog();
        let mut selected = Self::default();
        let mut blocked: Vec<String> = Vec::new();
        let mut unreadable = None;
        selector.scan(
            view,
            view.entries(selector.include.window.clone())?,
            predicates,
            Detail::Changes,
            |txn, hit| {
                selected.count(txn);
                let notes = match hit {
                    Hit::Whole => {
                        selected.changes.insert_range(txn.events.clone());
                        selected.tables.extend(txn.counts.iter().map(|(table, _)| catalog.root(*table)));
                        &txn.notes[..]
                    }
                    Hit::Part(Item::Note(at), _) => {
                        selected.changes.insert(txn.notes[at].0);
                        &txn.notes[at..=at]
                    }
                    Hit::Part(Item::Unreadable { why, .. }, _) => {
                        unreadable.get_or_insert(why);
                        &[]
                    }
                    Hit::Part(Item::Step(step), cells) => {
                        selected.tables.insert(step.shape.oid);
                        step.ids().for_each(|id| match &cells {
                            None => selected.changes.insert(id),
                            Some(cells) => cells.iter().for_each(|column| selected.changes.insert_cell(id, *column)),
                        });
                        &[]
                    }
                };
                for (_, note) in notes {
                    let named = irreversible(catalog, note).map(|what| format!("{what} (transaction {})", txn.xid));
                    blocked.extend(named.filter(|named| blocked.len() < 100 && blocked.last() != Some(named)));
                    if let Note::Schema(change) = note
                        && let Some(command) = change.command.as_ref().filter(|command| command.is_refresh())
                    {
                        let warning = format!("{} is not undone: run it again afterwards", command.describe());
                        selected.warnings.extend(Some(warning).filter(|warning| !selected.warnings.contains(warning)));
                    }
                }
                Ok(ControlFlow::Continue(()))
            },
        )?;
        if !blocked.is_empty() {
            return Err(Error::refused(
                "irreversible",
                "the selection holds a schema change or a TRUNCATE, which cannot be undone",
            )
            .detail(words::list(blocked))
            .hint("to undo only the row changes, leave these out with --except 'op=ddl,truncate'"));
        }
        if let Some(why) = unreadable {
            return Err((*why).clone());
        }
        selected.complete_undos(view, &selector.include)?;
        Ok(selected)
    }

    fn count(&mut self, txn: &Transaction) {
        if self.last.is_none_or(|(lsn, _)| lsn != txn.lsn) {
            self.transactions += 1;
            self.xids.extend((self.xids.len() < XIDS_KEPT).then_some(txn.xid));
            self.last = Some((txn.lsn, txn.time));
            self.first = self.first.or(self.last);
        }
    }

    /// An undo is taken back whole or not at all: nothing records which of its writes reversed which change.
    fn complete_undos(&mut self, view: &View, asked: &Filter) -> Result<()> {
        let ids = self.changes.ids();
        let mut covered = Roles::reversed_now(view);
        covered.extend(&self.changes);
        for undo in view.history().undos.iter().filter(|undo| any_within(&ids, &undo.events)) {
            let Some((mark, Mark { reversed, .. })) = undo.mark() else { continue };
            let is_note = |id| undo.notes.iter().any(|(noted, _)| *noted == id);
            if !undo.events.clone().all(|id| covered.has(id) || is_note(id)) {
                return Err(Error::refused(
                    "part_of_an_undo",
                    format!("the selection takes only a part of transaction {}", undo.xid),
                )
                .detail("that transaction is an undo, which can be taken back only as a whole")
                .hint(format!("leave it out with --except xid={0}, or undo all of it with --xid {0}", undo.xid)));
            }
            if !reversed.ids().is_subset(&ids) && asked.xids.is_none() {
                let caught = format!(
                    "transaction {} is an undo, and undoing it brings back the work that it reversed",
                    undo.xid
                );
                // A rollback in time means to; a search for some kind of change has merely stumbled on it.
                if !asked.ops.is_empty() || asked.looks_at_values() {
                    return Err(Error::refused("selects_an_undo", "the selection also matches an earlier repair")
                        .detail(caught)
                        .hint(format!("leave it out with --except xid={0}, or name it with --xid {0}", undo.xid)));
                }
                self.warnings.extend((self.warnings.len() < 20).then_some(caught));
            }
            self.changes.insert(mark);
        }
        Ok(())
    }
}
