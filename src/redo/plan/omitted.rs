//! The work that a redo leaves out: what its groups match, and the undos of that.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::position::Position;
use crate::ddl::LeftOutTables;
use crate::error::{Code, Error, Result};
use crate::journal::{Event, View, Window};
use crate::model::{ChangeSet, EventId, Note, Transaction, any_within, enclosing, words};
use crate::repair::{SetAsideKind, SetAsideReason};
use crate::select::{Predicates, Selected, Selector};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LeftOutWork {
    pub changes: ChangeSet,
    spared: LeftOutTables,
    /// Writes of an undo whose work the target has only in part.
    doubtful: ChangeSet,
}

fn matches(view: &View, group: &mut Selector, events: Range<EventId>, asks: &mut dyn Predicates) -> Result<Selected> {
    group.include.window.events = events;
    Selected::gather(view, group, asks)
}

/// Refuses to leave out what the target has already. A group with no lower bound means "from here on".
/// Returns whether the group may have had its use in an earlier run.
pub fn check_not_held(
    view: &View,
    group: &mut Selector,
    (position, ledger): (&Position, &Ledger),
    asks: &mut dyn Predicates,
) -> Result<bool> {
    if !group.has_start() {
        let Some(first) = ledger.skipped.ids().min() else { return Ok(false) };
        if first < view.horizon().event {
            return Ok(true);
        }
        let earlier = matches(view, group, first..position.next.max(first), asks)?.changes;
        return Ok(!earlier.ids().is_disjoint(&ledger.skipped.ids()));
    }
    let is_cut = group.is_cut(view);
    if is_cut && ledger.skipped.is_empty() {
        return Err(view
            .horizon()
            .refusal("the target may have the work that is to be left out")
            .hint("leave out only what comes later, with since or from-lsn"));
    }
    let end = if position.held.is_empty() { position.next } else { view.end() };
    let mut found = matches(view, group, 0..end, asks)?.changes;
    let any = !found.is_empty();
    found.remove(&ledger.unapplied());
    let ids = found.ids();
    let mut xids = Vec::new();
    for entry in view.entries(Window { events: ids.min().unwrap_or(end)..end, ..Window::default() })? {
        let txn = entry?.txn;
        let is_work = txn.tables().next().is_some() || txn.schema_changes().next().is_some();
        xids.extend((is_work && any_within(&ids, &txn.events) && position.holds(&txn)).then_some(txn.xid));
    }
    if xids.is_empty() {
        return Ok(any || is_cut);
    }
    Err(Error::refused(Code::AlreadyApplied, "the target has the work that is to be left out")
        .detail(format!("it is at LSN {}, and holds transaction {}", position.lsn, words::list(xids)))
        .hint("start from a copy that is older than that work, or leave out only what comes later"))
}

/// The names of the tables that each event of a transaction concerns, with whether it is a schema change.
fn concerns(view: &View, events: Range<EventId>, mut visit: impl FnMut(EventId, &str, bool)) -> Result<()> {
    let catalog = view.catalog();
    let mut names = rustc_hash::FxHashMap::default();
    let mut see = |id, table, is_command| {
        visit(id, names.entry(table).or_insert_with(|| catalog.name(catalog.root(table))), is_command);
    };
    for entry in view.entries(Window { events, ..Window::default() })? {
        let entry = entry?;
        for event in entry.events() {
            if let (id, Event::Row(row)) = event? {
                see(id, row.layout.table, false);
            }
        }
        for (id, note) in &entry.txn.notes {
            match note {
                Note::Truncate(table) => see(*id, *table, false),
                Note::Schema(change) if change.command.is_some() => {
                    change.touched().for_each(|table| see(*id, table, true));
                }
                _ => {}
            }
        }
    }
    Ok(())
}

impl LeftOutWork {
    /// With a scratch folder in `dependents`, a group that names particular work takes those in too.
    pub fn find(
        view: &View,
        groups: &mut [Selector],
        events: Range<EventId>,
        asks: &mut dyn Predicates,
        dependents: Option<&Path>,
    ) -> Result<Self> {
        let mut omitted = Self::default();
        for group in groups {
            let mut found = matches(view, group, events.clone(), asks)?;
            if let Some(scratch) = dependents.filter(|_| group.has_start()) {
                found.add_dependents(view, None, scratch)?;
            }
            // A command stays in force for a table only if every group that matches it spares that table.
            for id in found.commands.keys() {
                let mut spared = found.spared.get(id).cloned().unwrap_or_default();
                if omitted.changes.has(*id) {
                    spared.retain(|table| omitted.spared.get(id).is_some_and(|earlier| earlier.contains(table)));
                }
                omitted.spared.insert(*id, spared);
            }
            omitted.changes.extend(&found.changes);
        }
        omitted.spared.retain(|_, tables| !tables.is_empty());
        Ok(omitted)
    }

    pub fn add_schema_changes(&mut self, view: &View, events: Range<EventId>) {
        view.catalog().objects.commands.range(events).for_each(|(id, _)| self.changes.insert(*id));
        self.spared.clear();
    }

    /// Adds the undos of work that the target never got. `selection` gives that of a plan which is still running.
    pub fn add_undos(
        &mut self,
        view: &View,
        ledger: &Ledger,
        events: &Range<EventId>,
        selection: &dyn Fn(&str) -> Option<ChangeSet>,
    ) -> Result<()> {
        let undos = &view.history().undos;
        for undo in undos.iter().filter(|undo| events.contains(&undo.events.start)) {
            let Some((_, mark)) = undo.mark() else { continue };
            // A batch's own mark does not name the command whose rows it brings back.
            let marks = || undos.iter().filter_map(|other| other.mark()).filter(|(_, other)| other.plan == mark.plan);
            let mut reversed =
                if marks().any(|(_, mark)| mark.last) { None } else { selection(&mark.plan) }.unwrap_or_default();
            marks().for_each(|(_, mark)| reversed.extend(&mark.reversed));
            let mut skipped = ledger.skipped.clone();
            skipped.extend(&self.changes);
            let mut applied = reversed.clone();
            applied.remove(&skipped);
            let absent = skipped.restricted_to(&reversed.ids()).ids();
            if applied.is_empty() && !absent.is_empty() {
                self.changes.insert_range(undo.events.clone());
            } else if !absent.is_empty() && reversed.ids().min() < Some(view.horizon().event) {
                self.doubtful.insert_range(undo.events.clone());
            } else if !absent.is_empty() {
                self.split(view, undo, &absent, &applied.ids())?;
            }
        }
        Ok(())
    }

    /// Nothing records which write of an undo reversed which change, so each table goes as a whole.
    fn split(&mut self, view: &View, undo: &Transaction, absent: &RoaringTreemap, had: &RoaringTreemap) -> Result<()> {
        let all = absent | had;
        let mut lacking = BTreeSet::new();
        let mut having = BTreeSet::new();
        concerns(view, enclosing(&all), |id, table, _| {
            for (ids, tables) in [(absent, &mut lacking), (had, &mut having)] {
                if ids.contains(id) && !tables.contains(table) {
                    tables.insert(table.to_owned());
                }
            }
        })?;
        let commands = &view.catalog().objects.commands;
        if !commands.keys().any(|id| had.contains(*id)) {
            commands.range(undo.events.clone()).for_each(|(id, _)| self.changes.insert(*id));
        }
        concerns(view, undo.events.clone(), |id, table, is_command| match lacking.contains(table) && !is_command {
            true if having.contains(table) => self.doubtful.insert(id),
            true => self.changes.insert(id),
            false => {}
        })
    }

    /// Writes the part that falls among these events into a ledger.
    pub fn enter(&self, ledger: &mut Ledger, events: Range<EventId>) {
        let mut ids = RoaringTreemap::new();
        ids.insert_range(events.clone());
        ledger.skipped.extend(&self.changes.restricted_to(&ids));
        ledger.spared.extend(self.spared.range(events).map(|(id, tables)| (*id, tables.clone())));
        let mut doubtful = self.doubtful.restricted_to(&ids);
        doubtful.remove(&ledger.skipped);
        if !doubtful.is_empty() {
            let reason = "it takes back work of which the target has only a part";
            ledger.aside_for(&SetAsideReason::new(SetAsideKind::Unknowable, "an undo", reason)).extend(&doubtful);
        }
    }
}
