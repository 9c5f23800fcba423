//! What the journal keeps in memory: table definitions, undos and gaps.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Horizon;
use crate::model::{Catalog, Gap, Lsn, Note, SchemaChange, TableDef, Transaction, words};

#[derive(Clone, Default)]
pub struct History {
    journal: String,
    pub catalog: Catalog,
    /// The transactions that carry one of this journal's undo marks, oldest first.
    pub undos: Vec<Arc<Transaction>>,
    /// Those that reach the horizon.
    pub gaps: Vec<Gap>,
    pub horizon: Horizon,
    /// While there are no event triggers, where all definitions were last read.
    pub unwatched: Option<Lsn>,
}

impl History {
    pub(super) fn new(journal: &str) -> Self {
        Self { journal: journal.to_owned(), ..Self::default() }
    }

    fn unseen_change(&self, transaction: &Transaction, change: &SchemaChange) -> Option<Gap> {
        let from_lsn = self.unwatched?.max(change.as_before.unwrap_or_default());
        let now: FxHashMap<_, _> = change.tables.iter().map(|def| (def.oid, def)).collect();
        let essence = |def: &TableDef| (def.qualified(), def.root, def.parents.clone(), def.columns.clone());
        let differs =
            |def: &&Arc<TableDef>| now.get(&def.oid).map_or(change.complete, |now| essence(now) != essence(def));
        let protected = self.catalog.current().filter(|def| def.membership.is_some());
        let names: Vec<_> = protected.filter(differs).map(|def| def.qualified()).collect();
        let reason =
            format!("there are no event triggers, and a schema change went unrecorded in {}", words::list(&names));
        (!names.is_empty()).then_some(Gap { from_lsn, to_lsn: transaction.lsn, until: transaction.time, reason })
    }

    pub(super) fn absorb(&mut self, noted: &[Transaction], gaps: &[Gap]) {
        self.gaps.extend_from_slice(gaps);
        for transaction in noted {
            for (id, note) in &transaction.notes {
                let Note::Schema(change) = note else { continue };
                self.gaps.extend(self.unseen_change(transaction, change));
                if change.complete {
                    self.unwatched = change.unwatched.then_some(transaction.lsn);
                }
                self.catalog.record(*id, (transaction.xid, transaction.lsn, transaction.time), change);
                self.gaps.extend(change.fault.as_ref().map(|fault| Gap {
                    from_lsn: transaction.lsn,
                    to_lsn: transaction.lsn,
                    until: transaction.time,
                    reason: format!("a schema change went unrecorded ({fault})"),
                }));
            }
            if transaction.mark().is_some_and(|(_, mark)| mark.journal == self.journal) {
                self.undos.push(Arc::new(transaction.clone()));
            }
        }
        // Damage is found in any order, and the horizon's file may repeat a segment's gap.
        self.gaps.sort_by(|a, b| (a.to_lsn, a.from_lsn, &a.reason).cmp(&(b.to_lsn, b.from_lsn, &b.reason)));
        self.gaps.dedup_by(|a, b| (a.to_lsn, a.from_lsn, &a.reason) == (b.to_lsn, b.from_lsn, &b.reason));
        self.forget_old_gaps();
    }

    pub(super) fn move_to(&mut self, horizon: Horizon) {
        self.horizon = Horizon { unbroken_from: horizon.unbroken_from.max(self.horizon.unbroken_from), ..horizon };
        self.forget_old_gaps();
    }

    fn forget_old_gaps(&mut self) {
        let Horizon { lsn, unbroken_from, .. } = &mut self.horizon;
        for gap in self.gaps.extract_if(.., |gap| gap.to_lsn < *lsn) {
            *unbroken_from = gap.to_lsn.max(Lsn(gap.from_lsn.0 + 1)).max(*unbroken_from);
        }
    }
}
