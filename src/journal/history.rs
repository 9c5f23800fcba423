//! What the journal keeps in memory: table definitions, undos and gaps.

use std::sync::Arc;

use crate::model::{Catalog, Gap, Note, Transaction};

#[derive(Clone, Default)]
pub struct History {
    journal: String,
    pub catalog: Catalog,
    /// The transactions that carry one of this journal's undo marks, oldest first.
    pub undos: Vec<Arc<Transaction>>,
    pub gaps: Vec<Gap>,
}

impl History {
    pub(super) fn new(journal: &str) -> Self {
        Self { journal: journal.to_owned(), ..Self::default() }
    }

    pub(super) fn absorb(&mut self, noted: &[Transaction], gaps: &[Gap]) {
        self.gaps.extend_from_slice(gaps);
        for transaction in noted {
            for (id, note) in &transaction.notes {
                let Note::Schema(change) = note else { continue };
                self.catalog.record(*id, transaction, change);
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
        // Damage is found in any order.
        self.gaps.sort_by_key(|gap| gap.to_lsn);
    }
}
