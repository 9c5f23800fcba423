//! What lies ahead in the journal of a two-way follower, and bears on the changes that it is about to send: the
//! commands that its target has had already, and the rows that wait behind a change that is set aside.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use roaring::RoaringTreemap;

use super::collision::Winners;
use super::format_1::{self, Visits};
use super::keys::{RowKey, key_of_note, keys_of_change};
use crate::error::Result;
use crate::journal::{Entry, Event, View, Window};
use crate::model::{Catalog, EventId, Note, Oid, Relay, Retyping, SchemaChange, Transaction, any_within};
use crate::spill::HashFile;

pub struct PeerWrites {
    pub winners: Winners,
    scratch: PathBuf,
    /// The events from `first` up to this have been looked at.
    first: EventId,
    scanned: EventId,
    /// One past the last event that anything here is about.
    end: EventId,
    /// For each row, one past its first change that is set aside.
    waiting: HashFile,
    pub visits: Visits,
    /// The transactions in which peers have brought commands.
    brought: Vec<Arc<Transaction>>,
    /// Of those that the target has: for each top table, the last change to its columns; the last that converted
    /// values; and the last through which no earlier write can be carried.
    altered: BTreeMap<Oid, EventId>,
    converted: BTreeMap<Oid, EventId>,
    impassable: BTreeMap<Oid, EventId>,
    /// And each command with the end of its transaction.
    commands: BTreeMap<EventId, EventId>,
    /// The target's tables whose schema change may be on its way here, and whether it is sure to arrive.
    pub awaited: BTreeSet<Oid>,
    pub can_wait: bool,
}

impl PeerWrites {
    pub fn new(scratch: &Path, first: EventId, winners: Winners) -> Self {
        let (brought, altered, converted, impassable, commands, awaited, can_wait) = Default::default();
        Self {
            winners,
            scratch: scratch.into(),
            first,
            scanned: first,
            end: 0,
            waiting: HashFile::new(scratch.into(), 8 << 20),
            visits: Visits::new(),
            brought,
            altered,
            converted,
            impassable,
            commands,
            awaited,
            can_wait,
        }
    }

    /// Takes in the view's events from `next`, or from the first that is `waiting` if that is earlier.
    pub fn scan(&mut self, view: &View, next: EventId, waiting: &RoaringTreemap) -> Result<()> {
        let first = waiting.iter().find(|id| *id >= view.horizon().event).map_or(next, |id| id.min(next));
        if first >= self.end || first < self.first {
            *self = Self::new(&self.scratch, first, std::mem::take(&mut self.winners));
        }
        let matters = |span: &crate::journal::Span| span.activity.replicated || any_within(waiting, &span.events);
        for entry in view.entries_where(Window::from_event(self.scanned.max(first)), matters)? {
            let entry = entry?;
            let txn = &entry.txn;
            if format_1::is_of_pair(txn) {
                self.visits.take(view, &entry, &self.scratch)?;
            }
            if txn.is_from_peer() {
                self.brought.extend(txn.schema_changes().next().map(|_| txn.clone()));
                self.end = self.end.max(txn.events.end);
            }
            if any_within(waiting, &txn.events) {
                self.take_waiting(view, &entry, waiting)?;
            }
        }
        self.scanned = view.end();
        Ok(())
    }

    fn take_waiting(&mut self, view: &View, entry: &Entry, waiting: &RoaringTreemap) -> Result<()> {
        for event in entry.events() {
            let (id, event) = event?;
            let keys = match (&event, entry.txn.note(id)) {
                _ if !waiting.contains(id) => continue,
                (Event::Row(row), _) => keys_of_change(view, id, row),
                (_, Some(Note::Peer(Relay::Row(row)))) => key_of_note(view, id, row).into_iter().collect(),
                _ => continue,
            };
            keys.into_iter().try_for_each(|key| self.wait(key, id, &|id| waiting.contains(id)))?;
        }
        Ok(())
    }

    /// `has` says whether the target has the command at an event of a transaction.
    pub fn take_commands(&mut self, catalog: &Catalog, has: impl Fn(&Transaction, EventId) -> bool) {
        (self.altered, self.converted, self.impassable, self.commands) = Default::default();
        for txn in self.brought.clone() {
            for (id, note) in txn.notes.iter() {
                if let Note::Schema(change) = note
                    && has(&txn, *id)
                {
                    self.take_command(catalog, &txn, (*id, change));
                }
            }
        }
    }

    fn take_command(&mut self, catalog: &Catalog, txn: &Transaction, (id, change): (EventId, &SchemaChange)) {
        self.commands.insert(id, txn.events.end);
        let recomputed = catalog.recomputed_by(id, change);
        let is_undo = txn.notes.iter().any(|(_, note)| matches!(note, Note::Peer(Relay::Undo)));
        let pairs = change.touched().flat_map(|table| catalog.versions(table).windows(2));
        for (old, new) in pairs.filter(|pair| pair[1].since == id).map(|pair| (&pair[0].def, &pair[1])) {
            let root = catalog.root(old.oid);
            self.altered.extend((!old.same_rows(&new.def) || !new.rewritten.is_empty()).then_some((root, id)));
            // An undo gives back the old values of only the rows that its side had.
            let mut is_impassable = is_undo && self.converted.contains_key(&root);
            if recomputed.contains(&old.oid) {
                self.converted.insert(root, id);
                // Rows are known by their keys' text, and the target may have replaced a function since.
                is_impassable |= new.rewritten.iter().any(|(number, how)| {
                    old.key.as_ref().is_some_and(|key| key.columns.contains(number))
                        || matches!(how, Retyping::Using(expression) if catalog.objects.may_be_called_by(expression))
                });
            }
            self.impassable.extend(is_impassable.then_some((root, id)));
        }
    }

    /// Whether an earlier change to the row is set aside.
    pub fn is_waiting(&mut self, key: RowKey, before: EventId, is_aside: &dyn Fn(EventId) -> bool) -> Result<bool> {
        let first = if self.end == 0 { 0 } else { self.waiting.get(key)? };
        Ok((1..=before).contains(&first) && is_aside(first - 1))
    }

    pub fn wait(&mut self, key: RowKey, id: EventId, is_aside: &dyn Fn(EventId) -> bool) -> Result<()> {
        self.end = self.end.max(id + 1);
        Ok(if self.is_waiting(key, id, is_aside)? { Ok(()) } else { self.waiting.set(key, id + 1) }?)
    }

    /// The last change to the table's columns that the target has too, if that came after an event.
    pub fn alteration_after(&self, root: Oid, id: EventId) -> Option<EventId> {
        self.altered.get(&root).copied().filter(|at| *at > id)
    }

    pub fn is_converted_after(&self, root: Oid, id: EventId) -> bool {
        self.converted.get(&root).is_some_and(|at| *at > id)
    }

    pub fn is_impassable_after(&self, root: Oid, id: EventId) -> bool {
        self.impassable.get(&root).is_some_and(|at| *at > id)
    }

    /// `None` unless a peer brought the command, and the target has it.
    pub fn end_of_command(&self, at: EventId) -> Option<EventId> {
        self.commands.get(&at).copied()
    }
}
