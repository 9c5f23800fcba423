//! What a target has been spared, and what did not fit it. Both are sets of journal events: the values stay there.

use std::collections::{BTreeMap, BTreeSet};

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use crate::ddl::LeftOutTables;
use crate::error::Result;
use crate::journal::{Event, View, Window};
use crate::model::{ChangeSet, EventId, Lsn, NodeId, Note, Oid, Relay, Transaction, any_within};
use crate::redo::peer::plan::Collisions;
use crate::repair::{SetAsideKind, SetAsideReason};

/// A server's message can quote the row, so that each change would have a reason of its own.
const MOST_REASONS: usize = 500;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub skipped: ChangeSet,
    /// For a skipped command, the tables for which it was applied even so.
    pub spared: LeftOutTables,
    pub aside: Vec<(SetAsideReason, ChangeSet)>,
    /// Set aside, and then given up. Unlike skipped work, it still keeps what builds on it out.
    pub discarded: ChangeSet,
    /// The changes that went to a row which only looked like one that differs in the target.
    pub spares: ChangeSet,
    /// The tables that have had rows which differ in what identifies or constrains them, with the first such event.
    pub followed: BTreeMap<Oid, EventId>,
    /// The tables in which the target may reject what the source accepted.
    pub diverged: BTreeSet<Oid>,
    /// For a two-way follower: the deliveries that it has passed on without what was set aside of them, each by its
    /// origin and its first and last commit.
    #[serde(default)]
    pub passed_in_part: BTreeSet<(NodeId, Lsn, Lsn)>,
    /// Only in data format 1, until the target has them: a digest of the columns of each of its tables.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub builds: BTreeMap<Oid, i32>,
    /// Only in data format 1: the tables that it had truncated in its target after that had written to them, with the
    /// event before which those writes must therefore go back.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub resent: BTreeMap<Oid, EventId>,
    /// The tables that both sides have altered at once.
    #[serde(default)]
    pub altered_twice: BTreeSet<Oid>,
    /// The tables that a third node has repaired in the source, and perhaps not in the target.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub repaired_by_another: BTreeSet<Oid>,
    /// What was discarded before this event has been made up for.
    #[serde(default)]
    pub forgiven: EventId,
    /// The changes that the target lacked when a repair made the sides equal.
    #[serde(default, skip_serializing_if = "ChangeSet::is_empty")]
    pub repaired: ChangeSet,
    #[serde(default)]
    pub collisions: Collisions,
    /// How many of the journal's erasures the target has had.
    #[serde(default)]
    pub erasures: usize,
}

impl Ledger {
    pub fn aside_for(&mut self, reason: &SetAsideReason) -> &mut ChangeSet {
        let find = |all: &[(SetAsideReason, ChangeSet)], reason: &SetAsideReason| {
            all.iter().rposition(|(known, _)| known == reason)
        };
        let at = find(&self.aside, reason).unwrap_or_else(|| {
            let mut reason = reason.clone();
            if self.aside.len() >= MOST_REASONS && reason.kind == SetAsideKind::Rejected {
                reason.reason = "the target raised an error".into();
            }
            find(&self.aside, &reason).unwrap_or_else(|| {
                self.aside.push((reason, ChangeSet::default()));
                self.aside.len() - 1
            })
        });
        &mut self.aside[at].1
    }

    pub fn resent_before(&self, leaf: Oid) -> EventId {
        self.resent.get(&leaf).copied().unwrap_or(0)
    }

    /// All that waits for a retry.
    pub fn pending(&self) -> ChangeSet {
        let mut all = ChangeSet::default();
        self.aside.iter().for_each(|(_, changes)| all.extend(changes));
        all
    }

    /// All that the target has come past without it.
    pub fn unapplied(&self) -> ChangeSet {
        let mut all = self.pending();
        all.extend(&self.skipped);
        all.extend(&self.discarded);
        all
    }

    pub fn reason(&self, id: EventId) -> Option<&SetAsideReason> {
        self.aside.iter().find(|(_, changes)| changes.touches(id)).map(|(reason, _)| reason)
    }

    /// Sets aside whatever of a transaction is not left out already, or of the part of it that is `within` a set.
    pub fn set_aside_whole(&mut self, txn: &Transaction, within: Option<&ChangeSet>) {
        let mut ids = RoaringTreemap::new();
        ids.insert_range(txn.events.clone());
        let is_work = |note: &Note| {
            matches!(note, Note::Truncate(_)) || matches!(note, Note::Schema(change) if change.command.is_some())
        };
        txn.notes.iter().filter(|(_, note)| !is_work(note)).for_each(|(id, _)| _ = ids.remove(*id));
        let mut rest = ChangeSet::default();
        rest.insert_range(txn.events.clone());
        let mut rest = within.unwrap_or(&rest).restricted_to(&ids);
        rest.remove(&self.unapplied());
        if !rest.is_empty() {
            self.aside_for(&SetAsideReason::new(
                SetAsideKind::Transaction,
                "",
                "another part of its transaction does not fit",
            ))
            .extend(&rest);
        }
    }

    /// Takes changes off the list, and returns them.
    pub fn withdraw(&mut self, ids: &RoaringTreemap) -> ChangeSet {
        let taken = self.pending().restricted_to(ids);
        self.aside.iter_mut().for_each(|(_, changes)| changes.remove(&taken));
        self.aside.retain(|(_, changes)| !changes.is_empty());
        taken
    }

    /// For tables that were equal before an event: nothing earlier is lacking there any more. Changes that are set
    /// aside count only after a repair, which has overwritten them or done their work. With `only`, the repair came
    /// from a third node, which lacked those.
    pub fn forgive(
        &mut self,
        view: &View,
        tops: &[Oid],
        before: EventId,
        (is_repair, only): (bool, Option<&RoaringTreemap>),
    ) -> Result<()> {
        let mut ids = self.discarded.ids();
        let compared = self.aside.iter().filter(|(reason, _)| is_repair && reason.kind != SetAsideKind::ColumnMissing);
        compared.for_each(|(_, changes)| ids |= changes.ids());
        only.inspect(|only| ids &= *only);
        let events = ids.min().unwrap_or(before).max(view.horizon().event)..before;
        let (mut gone, mut kept) = (RoaringTreemap::new(), RoaringTreemap::new());
        for entry in
            view.entries_where(Window { events, ..Window::default() }, |span| any_within(&ids, &span.events))?
        {
            let entry = entry?;
            for event in entry.events().take_while(|_| any_within(&ids, &entry.txn.events)) {
                let (id, table) = match event? {
                    (id, Event::Row(row)) => (id, row.layout.table),
                    (id, Event::Note) => match entry.txn.note(id) {
                        Some(Note::Peer(Relay::Row(row))) => (id, row.table),
                        _ => continue,
                    },
                };
                let top = view.catalog().root(table);
                if ids.contains(id) && id < before && tops.contains(&top) {
                    gone.insert(id);
                    self.repaired_by_another.extend(only.map(|_| top));
                } else if ids.contains(id) {
                    kept.insert(id);
                }
            }
        }
        let mut lacked = self.withdraw(&gone);
        lacked.extend(&self.discarded.restricted_to(&gone));
        self.discarded.remove(&lacked);
        if only.is_some() {
            return Ok(());
        } else if is_repair {
            self.repaired = lacked;
        }
        for doubted in [&mut self.altered_twice, &mut self.repaired_by_another] {
            doubted.retain(|table| !tops.contains(table) && view.catalog().now(*table).is_some());
        }
        // What is left are commands, and changes that the journal no longer has.
        self.forgiven = kept.min().unwrap_or(before).min(before).max(self.forgiven);
        Ok(())
    }

    /// The changes that were discarded, and that no comparison has made up for.
    pub fn lacked(&self) -> u64 {
        self.discarded.ids().iter().filter(|id| *id >= self.forgiven).count() as u64
    }

    pub fn may_differ(&self) -> bool {
        self.lacked() > 0 || !self.altered_twice.is_empty() || !self.repaired_by_another.is_empty()
    }

    /// Whether a command that the target has come past took effect there, for one table or other unit.
    pub fn took(&self, at: EventId, unit: Oid) -> bool {
        let skipped = self.skipped.has(at) && self.spared.get(&at).is_none_or(|spared| !spared.contains(&unit));
        !skipped && !self.discarded.has(at) && !self.aside.iter().any(|(_, changes)| changes.has(at))
    }
}
