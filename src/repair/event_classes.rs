//! What each event is to one undo: selected, kept, or one half of an earlier undo and the work that it reversed.

use std::collections::{BTreeMap, BTreeSet};

use roaring::RoaringTreemap;
use rustc_hash::FxHashMap;

use crate::journal::View;
use crate::model::{ChangeSet, EventId, ObjectId, Oid, Transaction, UnseenChange, Xid, any_within};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventClass {
    Selected,
    Kept,
    /// An earlier undo, finished by event `until`, took it back. It is no later write, and is not undone again.
    Reversed {
        until: EventId,
    },
    /// A write of that undo.
    Reversal {
        until: EventId,
    },
}

#[derive(Clone)]
pub struct EventClasses {
    /// Without what was already undone.
    pub selected: ChangeSet,
    /// The selected changes that no event trigger reported, each by the event that found it and its object.
    pub unseen: BTreeSet<(EventId, ObjectId)>,
    pub already_undone: u64,
    /// The undos that took those back.
    pub undone_by: Vec<Xid>,
    /// The first event that matters.
    pub start: EventId,
    /// The tables whose rows need following; `None` if a cascade may reach any.
    pub tables: Option<BTreeSet<Oid>>,
    /// Later transactions that a cascade has added.
    pub cascaded: RoaringTreemap,
    /// The columns that an earlier undo treated as differences.
    pub earlier_deltas: BTreeSet<(Oid, i16)>,
    /// The events that a policy has added to the selection.
    pub added: RoaringTreemap,
    /// Every event whose class is `Selected` or `Reversed`, in whole or in part.
    involved: RoaringTreemap,
    /// For each plan, all that its batches reversed and the event at which they were done.
    reversals: Vec<(ChangeSet, EventId)>,
    reversal_ends: FxHashMap<Xid, EventId>,
}

impl EventClasses {
    /// Each undo in force, oldest first, with the events that it took back.
    pub fn undos_in_force(view: &View) -> Vec<(Xid, RoaringTreemap)> {
        view.history()
            .standing(&ChangeSet::default())
            .0
            .iter()
            .rev()
            .map(|(undo, mark)| (undo.xid, mark.reversed.ids()))
            .collect()
    }

    pub fn new(view: &View, changes: &ChangeSet, tables: Option<BTreeSet<Oid>>) -> Self {
        let (standing, reversed) = view.history().standing(changes);
        let mut selected = changes.clone();
        selected.remove(&reversed);
        let asked = changes.ids();
        let mut involved = selected.ids();
        let already_undone = asked.len() - involved.len();
        let undone_by = standing
            .iter()
            .rev()
            .filter(|(_, mark)| !mark.reversed.ids().is_disjoint(&asked))
            .map(|(undo, _)| undo.xid)
            .collect();

        let first = involved.min().unwrap_or(view.end());
        let relevant: Vec<_> = standing.into_iter().filter(|(undo, _)| undo.events.end > first).collect();
        let mut by_plan: BTreeMap<&str, (ChangeSet, EventId)> = BTreeMap::new();
        for (undo, mark) in &relevant {
            let (reversed, until) = by_plan.entry(&mark.plan).or_default();
            reversed.extend(&mark.reversed);
            *until = undo.events.end.max(*until);
        }
        by_plan.values().for_each(|(reversed, _)| involved |= reversed.ids());
        Self {
            selected,
            unseen: BTreeSet::new(),
            already_undone,
            undone_by,
            start: involved.min().unwrap_or(first),
            tables,
            cascaded: RoaringTreemap::new(),
            added: RoaringTreemap::new(),
            earlier_deltas: relevant.iter().flat_map(|(_, mark)| &mark.deltas).copied().collect(),
            involved,
            reversal_ends: relevant.iter().map(|(undo, mark)| (undo.xid, by_plan[mark.plan.as_str()].1)).collect(),
            reversals: by_plan.into_values().collect(),
        }
    }

    /// Whether anything in the transaction has a class other than `Kept`.
    pub fn involve(&self, txn: &Transaction) -> bool {
        any_within(&self.involved, &txn.events) || self.reversal_ends.contains_key(&txn.xid)
    }

    /// The class of one cell of an update, or with no `column`, of a whole event.
    pub fn of(&self, xid: Xid, id: EventId, column: Option<i16>) -> EventClass {
        let holds = |set: &ChangeSet| column.map_or_else(|| set.has(id), |column| set.has_cell(id, column));
        if self.involved.contains(id) {
            if let Some((_, until)) = self.reversals.iter().find(|(reversed, _)| holds(reversed)) {
                return EventClass::Reversed { until: *until };
            } else if holds(&self.selected) {
                return EventClass::Selected;
            }
        }
        self.reversal_ends.get(&xid).map_or(EventClass::Kept, |until| EventClass::Reversal { until: *until })
    }

    /// The class of a change that event `at` has only found.
    pub fn of_unseen(&self, at: EventId, object: ObjectId, change: &UnseenChange) -> EventClass {
        match change.writer.and_then(|writer| self.reversal_ends.get(&writer)) {
            _ if self.unseen.contains(&(at, object)) => EventClass::Selected,
            Some(until) => EventClass::Reversal { until: *until },
            None => EventClass::Kept,
        }
    }

    pub fn select(&mut self, more: &ChangeSet) {
        let mut more = more.clone();
        self.reversals.iter().for_each(|(reversed, _)| more.remove(reversed));
        self.added |= more.ids() - &self.involved;
        self.involved |= more.ids();
        self.selected.extend(&more);
    }

    pub fn cascade(&mut self, txn: &Transaction) {
        let mut all = ChangeSet::default();
        all.insert_range(txn.events.clone());
        self.select(&all);
        self.cascaded.insert(txn.xid.0);
    }
}
