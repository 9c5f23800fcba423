//! What the journal keeps in memory: table definitions, undos and gaps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use rustc_hash::FxHashMap;

use super::Horizon;
use crate::model::{Catalog, EventId, Gap, Lsn, Note, Oid, SchemaChange, TableDef, Transaction, time, words};

/// A difference between two readings of the definitions, with no event trigger to say who made it.
#[derive(Clone)]
pub struct Unseen {
    pub from_lsn: Lsn,
    pub to_lsn: Lsn,
    pub until: DateTime<Utc>,
    /// 0 stands for any object outside a table.
    pub tables: BTreeSet<Oid>,
    objects: String,
}

impl Unseen {
    pub fn describe(&self) -> String {
        format!(
            "a schema change before {} that no event trigger recorded, in {}",
            time::format(self.until),
            self.objects
        )
    }
}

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
    /// The tables that were found by such a reading, with the position from which on they may have existed.
    pub appeared: BTreeMap<Oid, Lsn>,
    pub unseen: Vec<Unseen>,
}

impl History {
    pub(super) fn new(journal: &str) -> Self {
        Self { journal: journal.to_owned(), ..Self::default() }
    }

    fn unseen_gap(&mut self, transaction: &Transaction, change: &SchemaChange, from_lsn: Lsn) -> Option<Gap> {
        let now: FxHashMap<_, _> = change.tables.iter().map(|def| (def.oid, def)).collect();
        let essence = |def: &TableDef| (def.qualified(), def.root, def.parents.clone(), def.columns.clone());
        let differs = |def: &&Arc<TableDef>| {
            let is_renamed = |now: &TableDef| now.naming.as_ref().zip(def.naming.as_ref()).is_some_and(|(a, b)| a != b);
            now.get(&def.oid).map_or(change.complete, |now| essence(now) != essence(def) || is_renamed(now))
        };
        let new: Vec<_> = change.tables.iter().filter(|def| self.catalog.versions(def.oid).is_empty()).collect();
        self.appeared.extend(new.iter().map(|def| (def.oid, from_lsn)));
        // A statement on its parent has written it unseen.
        let is_part = |def: &&Arc<TableDef>| {
            !def.is_excluded() && def.parents.iter().any(|parent| self.catalog.now(*parent).is_some())
        };
        let protected = self.catalog.current().filter(|def| def.membership.is_some());
        let names: Vec<_> =
            protected.filter(differs).chain(new.into_iter().filter(is_part)).map(|def| def.qualified()).collect();
        let reason =
            format!("there are no event triggers, and a schema change went unrecorded in {}", words::list(&names));
        (!names.is_empty()).then_some(Gap { from_lsn, to_lsn: transaction.lsn, until: transaction.time, reason })
    }

    /// For an event that the catalog has recorded.
    fn unseen_objects(&self, id: EventId, transaction: &Transaction, from_lsn: Lsn) -> Option<Unseen> {
        let objects = &self.catalog.objects;
        let (_, changed) = objects.changes_from(id).next().filter(|(at, _)| *at == id)?;
        let mut tables = BTreeSet::new();
        let mut names = BTreeSet::new();
        for object in changed.iter().filter_map(|changed| objects.near(*changed, id)) {
            let holder = match object.parent {
                Some(parent) if object.unit == object.id => parent.1,
                _ => object.unit.1,
            };
            tables.insert(if self.catalog.versions(holder).is_empty() { 0 } else { holder });
            names.insert(objects.path(object.unit, id).join("."));
        }
        Some(Unseen { from_lsn, to_lsn: transaction.lsn, until: transaction.time, tables, objects: words::list(names) })
    }

    pub(super) fn absorb(&mut self, noted: &[Transaction], gaps: &[Gap]) {
        self.gaps.extend_from_slice(gaps);
        for transaction in noted {
            for (id, note) in &transaction.notes {
                let Note::Schema(change) = note else { continue };
                let last_read = self.unwatched.map(|lsn| lsn.max(change.as_before.unwrap_or_default()));
                let gap = last_read.and_then(|from_lsn| self.unseen_gap(transaction, change, from_lsn));
                self.gaps.extend(gap);
                if change.complete {
                    self.unwatched = change.unwatched.then_some(transaction.lsn);
                }
                self.catalog.record(*id, (transaction.xid, transaction.lsn, transaction.time), change);
                let unseen = last_read.and_then(|from_lsn| self.unseen_objects(*id, transaction, from_lsn));
                self.unseen.extend(unseen);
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
