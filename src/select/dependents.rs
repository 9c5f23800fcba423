//! Adds to a narrowed selection what the same transactions did because of the selected changes.
//!
//! Those are the changes to rows that refer to a key which came or went, the writes of the rows' triggers, and the columns
//! that a trigger derived from a selected one.

use std::collections::BTreeMap;
use std::path::Path;

use roaring::RoaringTreemap;

use super::selected::{Condition, Selected, command};
use crate::error::{Code, Error, Result};
use crate::journal::{Entry, Event, View, Window};
use crate::model::{
    Catalog, ChangeSet, EventId, Named, Note, Oid, Op, Reference, SentRow, TableDef, Triggers, any_within, hash, words,
};
use crate::spill::HashFile;

const WENT: u64 = 1;
const CAME: u64 = 2;
/// Who looked a value up: a trigger's run for a selected row, or one for another.
const BY_SELECTED: u64 = 1;
const BY_OTHERS: u64 = 2;

/// The runs of the triggers that write one table in one way.
#[derive(Default)]
struct Runs {
    triggers: Vec<(Oid, Named)>,
    count: u64,
    /// Those for selected rows, by their place among all.
    selected: RoaringTreemap,
    /// The changes that may be their work, each with the table that holds its row.
    writes: RoaringTreemap,
    tables: Vec<Oid>,
    /// The writes whose rows only runs for selected rows looked up, and those that only other runs did.
    theirs: RoaringTreemap,
    others: RoaringTreemap,
}

/// What a trigger looks for in a table, as a hash of the values that its own row or a row of that table has.
fn looked_up(trigger: &Named, table: &TableDef, row: &SentRow, is_own: bool) -> Option<u128> {
    let lookups = trigger.1.lookups.iter().filter(|(column, _)| table.column_named(column).is_some());
    let image = row.change.before.as_ref().filter(|_| !is_own).unwrap_or(row.image());
    let values: Vec<_> =
        lookups.map(|(column, own)| row.named(image, if is_own { own } else { column })).collect::<Option<_>>()?;
    (!values.is_empty()).then(|| hash(table.oid.into(), values))
}

struct Search<'a> {
    catalog: &'a Catalog,
    selected: &'a mut Selected,
    /// What `--except` leaves.
    allowed: Option<&'a ChangeSet>,
    triggers: Triggers,
    scratch: &'a Path,
    added: BTreeMap<Oid, u64>,
}

impl Selected {
    pub fn add_dependents(&mut self, view: &View, allowed: Option<&ChangeSet>, scratch: &Path) -> Result<()> {
        let (catalog, ids) = (view.catalog(), self.changes.ids());
        let Some((first, last)) = ids.min().zip(ids.max()) else { return Ok(()) };
        let mut search =
            Search { catalog, selected: self, allowed, triggers: Triggers::default(), scratch, added: BTreeMap::new() };
        let mut references = (EventId::MAX, Vec::new());
        for entry in view.entries(Window { events: first..last + 1, ..Window::default() })? {
            let entry = entry?;
            let txn = &entry.txn;
            if !any_within(&ids, &txn.events)
                || txn.mark().is_some()
                || txn.events.clone().all(|id| search.selected.changes.has(id))
            {
                continue;
            }
            let at = catalog.objects.last_change(txn.events.start.saturating_sub(1));
            if references.0 != at {
                references = (at, catalog.references_at(at));
            }
            let is_written = |root: Oid| txn.tables().any(|table| catalog.root_at(table, at) == root);
            let own: Vec<&Reference> =
                references.1.iter().filter(|own| is_written(own.parent) && is_written(own.child)).collect();
            if !own.is_empty() || txn.tables().any(|table| !search.triggers.of(catalog, table, at).is_empty()) {
                search.transaction(&entry, &own)?;
            }
        }
        let added = words::list(
            search.added.iter().map(|(table, n)| format!("{} of {}", words::count(*n, "change"), catalog.name(*table))),
        );
        self.warnings.extend((!added.is_empty()).then(|| {
            format!("these depend on the selected changes, and go with them unless you say --no-dependents: {added}")
        }));
        Ok(())
    }
}

impl Search<'_> {
    fn total(&self) -> u64 {
        self.added.values().sum()
    }

    fn take(&mut self, id: EventId, table: Oid) {
        if !self.selected.changes.has(id) && self.allowed.is_none_or(|allowed| allowed.has(id)) {
            self.selected.changes.insert(id);
            self.selected.tables.insert(table);
            *self.added.entry(self.catalog.root_at(table, id)).or_default() += 1;
        }
    }

    fn each_row(&mut self, entry: &Entry, mut visit: impl FnMut(&mut Self, &SentRow) -> Result<()>) -> Result<()> {
        for event in entry.events() {
            if let (id, Event::Row(change)) = event?
                && let Some(row) = SentRow::new(self.catalog, id, &change)
            {
                visit(self, &row)?;
            }
        }
        Ok(())
    }

    fn transaction(&mut self, entry: &Entry, references: &[&Reference]) -> Result<()> {
        let mut keys = HashFile::new(self.scratch.into(), 4 << 20);
        loop {
            let before = self.total();
            let mut runs = BTreeMap::new();
            let mut has_new_keys = false;
            let mut lookups = HashFile::new(self.scratch.into(), 4 << 20);
            self.each_row(entry, |search, row| {
                search.derived_columns(row);
                has_new_keys |= search.follow_keys(row, references, &mut keys)?;
                search.count_runs(entry, row, &mut runs, &mut lookups)
            })?;
            self.truncated_children(entry, references);
            if self.total() > before || has_new_keys {
                continue;
            }
            runs.retain(|_, runs: &mut Runs| !runs.selected.is_empty());
            if !runs.is_empty() {
                self.trigger_writes(entry, runs, &mut lookups)?;
            }
            if self.total() == before {
                return Ok(());
            }
        }
    }

    fn derived_columns(&mut self, row: &SentRow) {
        if self.selected.changes.has(row.id) || !self.selected.changes.touches(row.id) {
            return;
        }
        for trigger in
            self.triggers.of(self.catalog, row.change.layout.table, row.id).iter().filter(|own| own.1.fires_for(row))
        {
            for (assigned, sources) in &trigger.1.assigns {
                let changes = &mut self.selected.changes;
                let Some(derived) = row.changed().find(|column| column.name == *assigned) else { continue };
                let has_source = row
                    .changed()
                    .any(|column| changes.has_cell(row.id, column.number) && sources.contains(&column.name));
                let is_allowed = self.allowed.is_none_or(|allowed| allowed.has_cell(row.id, derived.number));
                if has_source && is_allowed && !changes.has_cell(row.id, derived.number) {
                    changes.insert_cell(row.id, derived.number);
                    *self.added.entry(row.top.oid).or_default() += 1;
                }
            }
        }
    }

    /// Takes the row if it is the child of a selected one. Returns whether it has a selected key that was not known.
    fn follow_keys(&mut self, row: &SentRow, references: &[&Reference], keys: &mut HashFile) -> Result<bool> {
        let mut is_new = false;
        for (reference, n) in references.iter().zip(0_u128..) {
            let sides = |columns| {
                let [old, new] =
                    [&row.change.before, &row.change.after].map(|image| row.link(image.as_ref()?, columns));
                [(old, WENT), (new, CAME)]
                    .into_iter()
                    .filter(move |_| old != new)
                    .filter_map(move |(key, how)| Some((key? ^ n, how)))
            };
            for (key, how) in sides(&reference.columns).filter(|_| reference.child == row.top.oid) {
                if keys.get(key)? & how != 0 {
                    self.take(row.id, row.change.layout.table);
                }
            }
            let is_selected =
                reference.referenced.iter().any(|column| self.selected.changes.has_cell(row.id, column.2 as i16));
            for (key, how) in sides(&reference.referenced).filter(|_| reference.parent == row.top.oid && is_selected) {
                let known = keys.get(key)?;
                is_new |= known & how == 0;
                keys.set(key, known | how)?;
            }
        }
        Ok(is_new)
    }

    fn truncated_children(&mut self, entry: &Entry, references: &[&Reference]) {
        let truncations = || {
            entry.txn.notes.iter().filter_map(|(id, note)| {
                if let Note::Truncate(table) = note { Some((*id, *table, note)) } else { None }
            })
        };
        for (id, table, note) in truncations() {
            let is_parent = |other: Oid| {
                let [child, parent] = [table, other].map(|own| self.catalog.root_at(own, id));
                references.iter().any(|reference| (reference.child, reference.parent) == (child, parent))
            };
            let parent = truncations().find(|(id, other, _)| self.selected.changes.has(*id) && is_parent(*other));
            if let Some((parent, ..)) = parent.filter(|_| !self.selected.changes.has(id)) {
                self.take(id, table);
                let by_parents = |own: &Condition| Condition {
                    predicate: String::new(),
                    tables: vec![table],
                    leaves_out: own.leaves_out,
                };
                let conditions =
                    self.selected.conditions.get(&parent).map(|own| (id, own.iter().map(by_parents).collect()));
                self.selected.conditions.extend(conditions.filter(|_| self.selected.changes.has(id)));
                let what = command(self.catalog, note).filter(|_| self.selected.changes.has(id));
                self.selected.commands.extend(what.map(|what| (id, (entry.txn.xid, what, [table].into()))));
            }
        }
    }

    fn count_runs(
        &self,
        entry: &Entry,
        row: &SentRow,
        runs: &mut BTreeMap<(Oid, Op), Runs>,
        lookups: &mut HashFile,
    ) -> Result<()> {
        let changes = &self.selected.changes;
        for trigger in self
            .triggers
            .of(self.catalog, row.change.layout.table, row.id)
            .iter()
            .filter(|own| own.1.writes_any() && own.1.fires_for(row))
        {
            let is_selected = changes.has(row.id)
                || row
                    .changed()
                    .any(|column| changes.has_cell(row.id, column.number) && trigger.1.mentions(&column.name));
            let mut written: Vec<Oid> = entry
                .txn
                .tables()
                .map(|table| self.catalog.root_at(table, row.id))
                .filter(|table| *table != row.top.oid)
                .collect();
            written.sort_unstable();
            written.dedup();
            for table in written.into_iter().filter_map(|table| self.catalog.def_at(table, row.id)) {
                for op in [Op::Insert, Op::Update, Op::Delete]
                    .into_iter()
                    .filter(|op| trigger.1.writes(table).any(|own| own == *op))
                {
                    let runs = runs.entry((table.oid, op)).or_default();
                    if !runs.triggers.iter().any(|(source, known)| *source == row.top.oid && known.0 == trigger.0) {
                        runs.triggers.push((row.top.oid, trigger.clone()));
                    }
                    runs.selected.extend(is_selected.then_some(runs.count));
                    runs.count += 1;
                    if let Some(key) = looked_up(trigger, table, row, true) {
                        let known = lookups.get(key)?;
                        lookups.set(key, known | if is_selected { BY_SELECTED } else { BY_OTHERS })?;
                    }
                }
            }
        }
        Ok(())
    }

    fn trigger_writes(
        &mut self,
        entry: &Entry,
        mut all: BTreeMap<(Oid, Op), Runs>,
        lookups: &mut HashFile,
    ) -> Result<()> {
        self.each_row(entry, |_, row| {
            let Some(runs) = all.get_mut(&(row.top.oid, row.op())) else { return Ok(()) };
            let is_mentioned = |name: &str| runs.triggers.iter().any(|(_, trigger)| trigger.1.mentions(name));
            if row.change.before == row.change.after
                || row.op() != Op::Update
                || row.changed().any(|column| is_mentioned(&column.name))
            {
                runs.writes.insert(row.id);
                if let [(_, only)] = &runs.triggers[..]
                    && let Some(key) = looked_up(only, row.top, row, false)
                {
                    match lookups.get(key)? {
                        BY_SELECTED => _ = runs.theirs.insert(row.id),
                        BY_OTHERS => _ = runs.others.insert(row.id),
                        _ => {}
                    }
                }
                runs.tables
                    .extend((!runs.tables.contains(&row.change.layout.table)).then_some(row.change.layout.table));
            }
            Ok(())
        })?;
        for ((table, op), runs) in all {
            let is_open = |id| !self.selected.changes.has(id) && self.allowed.is_none_or(|allowed| allowed.has(id));
            if !runs.writes.iter().any(is_open) {
                continue;
            }
            // One trigger runs for the rows in their order.
            let is_in_order = matches!(&runs.triggers[..], [(_, only)] if only.1.is_for_each_row)
                && runs.writes.len() % runs.count == 0;
            let each = (runs.writes.len() / runs.count).max(1);
            let by_order = || {
                runs.writes
                    .iter()
                    .zip(0..)
                    .filter(|(_, n)| runs.selected.contains(n / each))
                    .map(|(id, _)| id)
                    .collect()
            };
            let theirs = match () {
                () if runs.selected.len() == runs.count => Some(runs.writes.clone()),
                () if runs.theirs.len() + runs.others.len() == runs.writes.len() => Some(runs.theirs.clone()),
                () => is_in_order
                    .then(by_order)
                    .filter(|own: &RoaringTreemap| runs.theirs.is_subset(own) && runs.others.is_disjoint(own)),
            };
            if let Some(theirs) = theirs {
                theirs.iter().for_each(|id| self.take(id, runs.tables[0]));
                self.selected.tables.extend(&runs.tables);
            } else if op != Op::Insert {
                let (triggers, table) =
                    (words::list(runs.triggers.iter().map(|(_, trigger)| &trigger.0)), self.catalog.name(table));
                return Err(Error::refused(
                    Code::DependentsUnclear,
                    format!("the journal cannot tell which changes to {table} belong to the selected rows"),
                )
                .detail(format!("in transaction {}, {triggers} wrote it for those rows and for others", entry.txn.xid))
                .hint("select the other rows too, or leave that table as it is with --no-dependents"));
            }
        }
        Ok(())
    }
}
