//! Keeps track of which rows and cells are damaged. Its parts find the later work that read, copied or purged them.

mod collisions;
mod later_changes;
mod triggers;
mod unmarked;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Repair;
use super::findings::Findings;
use crate::error::Result;
use crate::journal::{FollowedKeys, Sought, Span, View, key_hash};
use crate::model::{
    Catalog, ColumnDef, Counts, EventId, Named, Note, Oid, Op, Reference, SentRow, Transaction, TriggerCode, Triggers,
    Value, Xid, hash,
};
use crate::repair::{EventClass, EventClasses};
use crate::rows::Replacements;
use crate::spill::HashFile;

/// In a row's marks: the selection inserted it. Each other bit stands for some of its columns.
const INSERTED: u64 = 1;
const MEMORY: usize = 4 << 20;

fn bit(column: &ColumnDef) -> u64 {
    2 << (column.number as u64 % 63)
}

/// What the selection did to one top table.
#[derive(Default)]
struct Damage {
    columns: BTreeSet<i16>,
    has_inserts: bool,
    has_deletes: bool,
    is_emptied: bool,
    /// The rows that it updated and that are still damaged, and those that were deleted so.
    rows: u64,
    purged: u64,
    /// The first few transactions that deleted them, each with all its deletes in the table.
    purges: Vec<(Xid, u64)>,
    was_updated_later: bool,
    has_moved_keys: bool,
    /// The tables of its tree in which rows have got marks, and the event from which those no longer find their rows.
    marked: BTreeSet<Oid>,
    unmarked_from: Option<EventId>,
    /// The rows that have been deleted since, and may have been damaged.
    purged_unmarked: u64,
}

/// What is kept of the damaged rows, once some later transaction has made that necessary.
struct Followed {
    marks: HashFile,
    /// Of the rows that have had marks.
    keys: FollowedKeys,
    /// The values that they had in the columns which triggers look up, and the keys that the selection gave them.
    values: HashFile,
    /// By a row's image, the transaction that deleted it.
    deleted_by: HashFile,
    /// The rows that the selection deleted.
    deleted: HashFile,
    references: Vec<Reference>,
}

pub struct DamagedRows {
    repair: Repair,
    start: EventId,
    deltas: BTreeSet<(Oid, i16)>,
    pub left_alone: BTreeSet<Oid>,
    scratch: PathBuf,
    replacements: Rc<Replacements>,
    /// Until rows are followed, it has every table that a selected transaction wrote.
    tables: BTreeMap<Oid, Damage>,
    followed: Option<Followed>,
    looked_up: BTreeSet<(Oid, String)>,
    triggers: Triggers,
    /// By table and state of the schema: the triggers that read a damaged table, and that table.
    readers: FxHashMap<(Oid, EventId), Vec<(Named, Oid)>>,
    /// The tables that have got later inserts.
    filled: BTreeSet<Oid>,
    references: Option<Vec<Reference>>,
}

fn value_key(table: Oid, column: &str, value: &Value) -> u128 {
    hash(table.into(), [&Some(column.as_bytes().to_vec().into()), value])
}

/// A column may get its foreign key only after it is filled.
fn references_since(catalog: &Catalog, start: EventId) -> Vec<Reference> {
    let mut all = catalog.references_at(start);
    let mut added = catalog.references_at(EventId::MAX);
    added.retain(|new| all.iter().all(|old| (&old.columns, &old.referenced) != (&new.columns, &new.referenced)));
    all.extend(added);
    all
}

fn counts_in(catalog: &Catalog, txn: &Transaction, root: Oid) -> Counts {
    txn.counts_in(|table| catalog.root_at(table, txn.events.start) == root)
}

impl DamagedRows {
    pub fn new(
        repair: Repair,
        start: EventId,
        deltas: BTreeSet<(Oid, i16)>,
        replacements: Rc<Replacements>,
        scratch: &Path,
    ) -> Self {
        let (tables, followed, looked_up, triggers, readers, filled, references) = Default::default();
        Self {
            repair,
            start,
            deltas,
            left_alone: BTreeSet::new(),
            scratch: scratch.into(),
            replacements,
            tables,
            followed,
            looked_up,
            triggers,
            readers,
            filled,
            references,
        }
    }

    /// The top table under which the damage of this one is kept.
    fn root(&self, catalog: &Catalog, table: Oid, at: EventId) -> Oid {
        self.replacements
            .copies
            .first_original(table)
            .map_or_else(|| catalog.root_at(table, at), |original| original.oid)
    }

    /// A row of a copy that the repair follows is one of the original. `None` while the other of the two has the name.
    pub fn as_original<'a>(&self, catalog: &'a Catalog, row: &SentRow<'a>) -> Option<SentRow<'a>> {
        let (copies, mut row) = (&self.replacements.copies, *row);
        let is_retired = copies.of(row.top.oid).next().is_some_and(|copied| copied.since <= row.id);
        if is_retired || copies.is_being_filled(row.top.oid, row.id) {
            return None;
        }
        if let Some(original) = copies.first_original(row.top.oid) {
            row.top = catalog.def_at(original.oid, self.start)?;
        }
        Some(row)
    }

    fn readers(&mut self, catalog: &Catalog, table: Oid, at: EventId) -> &[(Named, Oid)] {
        self.readers.entry((table, catalog.objects.last_change(at))).or_insert_with(|| {
            let only_records = |code: &TriggerCode| {
                if self.left_alone.is_empty() {
                    return false;
                }
                let mut written = catalog.current().filter(|table| code.writes(table).next().is_some()).peekable();
                written.peek().is_some() && written.all(|table| self.left_alone.contains(&table.oid))
            };
            let deriving = self
                .triggers
                .of(catalog, table, at)
                .into_iter()
                .filter(|own| own.1.writes_any() && !only_records(&own.1) || !own.1.assigns.is_empty());
            let named_at = |root: Oid| if self.replacements.copies.of(root).next().is_some() { self.start } else { at };
            let damaged = || self.tables.keys().filter_map(|root| catalog.def_at(*root, named_at(*root)));
            let reading = |own: Named| {
                damaged().filter(|def| own.1.reads(def)).map(|def| (own.clone(), def.oid)).collect::<Vec<_>>()
            };
            let unseen = self.triggers.unseen_writers(catalog, table, at).into_iter();
            let unseen = unseen.filter(|own| !only_records(&own.1)).flat_map(reading);
            // The trigger of a view reads its table to find the row.
            let root = catalog.root_at(table, at);
            deriving.flat_map(reading).chain(unseen.filter(|(_, read)| *read != root)).collect()
        })
    }

    fn is_new(&self, catalog: &Catalog, table: Oid, column: &ColumnDef) -> bool {
        catalog.def_at(table, self.start).is_some_and(|then| then.column(column.number).is_none())
    }

    /// Says whether the transaction's rows must be read. `None`: it has started afresh, to keep more of the damaged rows.
    pub fn prepare(&mut self, catalog: &Catalog, txn: &Transaction, classes: &EventClasses) -> Option<bool> {
        let at = txn.events.start;
        if classes.involve(txn) || txn.mark().is_some() {
            let known = self.tables.len();
            for table in txn.tables().filter(|_| txn.mark().is_none() || classes.selected.has(at)) {
                self.tables.entry(self.root(catalog, table, at)).or_default();
            }
            for (id, note) in &txn.notes {
                if let Note::Truncate(table) = note {
                    self.tables.entry(self.root(catalog, *table, at)).or_default().is_emptied |=
                        classes.selected.has(*id);
                }
            }
            self.readers.retain(|_, _| self.tables.len() == known);
            return Some(self.followed.is_some());
        }
        let mut is_needed =
            txn.schema_changes().next().is_some() && !self.tables.is_empty() && self.may_replace(catalog, txn);
        is_needed |= self.collisions(txn).next().is_some();
        let mut follows_damage = false;
        let known = self.looked_up.len();
        for (table, counts) in &txn.counts {
            let root = self.root(catalog, *table, at);
            self.filled.extend((counts.inserts > 0).then_some(root));
            if let Some(damage) = self.tables.get_mut(&root) {
                damage.was_updated_later |= counts.updates > 0;
                follows_damage = true;
                let has_new_column = || {
                    let last = catalog.def_at(root, txn.events.end).and_then(|def| def.columns.last());
                    last.is_some_and(|column| self.is_new(catalog, root, column))
                };
                let derives = || {
                    self.triggers
                        .of(catalog, *table, at)
                        .iter()
                        .any(|own| !own.1.only_stamps_time() && !own.1.own_columns.is_empty())
                };
                is_needed |= counts.deletes > 0
                    || counts.updates > 0 && (self.repair == Repair::Redo || has_new_column() || derives());
            }
            for (trigger, read) in self.readers(catalog, *table, at).to_vec() {
                is_needed = true;
                self.looked_up.extend(trigger.1.lookups.iter().map(|(column, _)| (read, column.clone())));
            }
            if self.repair == Repair::Redo {
                let references = self.references.get_or_insert_with(|| references_since(catalog, self.start));
                let may_have_moved = |parent| {
                    self.tables.get(parent).is_some_and(|damage| damage.has_moved_keys || self.followed.is_none())
                };
                is_needed |=
                    references.iter().any(|reference| reference.child == root && may_have_moved(&reference.parent));
            }
        }
        if is_needed && self.followed.is_none() || self.looked_up.len() > known {
            let file = || HashFile::new(self.scratch.clone(), MEMORY);
            let references = self.references.clone().unwrap_or_else(|| references_since(catalog, self.start));
            let keys = FollowedKeys::default();
            self.followed =
                Some(Followed { marks: file(), keys, values: file(), deleted_by: file(), deleted: file(), references });
            (self.tables, self.readers, self.filled) = Default::default();
            return None;
        }
        Some(self.followed.is_some() && (is_needed || follows_damage))
    }

    /// For a span of later work that [`Self::prepare`] wants read. To an undo, a row without marks tells nothing, unless a
    /// trigger has read others for it.
    pub fn must_read(&mut self, view: &View, span: &Span) -> Result<bool> {
        let (catalog, at) = (view.catalog(), span.events.start);
        if self.repair == Repair::Redo || span.tables.iter().any(|table| !self.readers(catalog, *table, at).is_empty())
        {
            return Ok(true);
        }
        let followed = self.followed.as_ref().expect("rows are followed");
        view.may_hold(span, |table| match self.root(catalog, table, at) {
            root if root != catalog.root_at(table, at) => Sought::Everything,
            root if !self.tables.contains_key(&root) || !followed.keys.has_any(root) => Sought::Nothing,
            root if self.tables[&root].unmarked_from.is_some() => Sought::Everything,
            root => followed.keys.sought(catalog, (table, root), span),
        })
    }

    pub fn take(
        &mut self,
        catalog: &Catalog,
        (txn, row): (&Transaction, &SentRow),
        classes: &EventClasses,
        found: &mut Findings,
    ) -> Result<()> {
        let class = |column: Option<&ColumnDef>| classes.of(txn.xid, row.id, column.map(|column| column.number));
        let is_later = !classes.involve(txn) && txn.mark().is_none();
        if is_later {
            self.find_readers(catalog, (txn, row), found)?;
        }
        let table = row.top.oid;
        let (Some(followed), true) = (&mut self.followed, self.tables.contains_key(&table)) else { return Ok(()) };
        let before = row.change.before.as_ref().map(|image| row.identity(image));
        let had = before.map(|key| followed.marks.get(key)).transpose()?.unwrap_or(0);
        let damage = self.tables.get_mut(&table).expect("found above");
        let mut marks = had;
        let mut is_selected = row.op() != Op::Update && class(None) == EventClass::Selected;
        match row.op() {
            Op::Insert if is_selected => (marks, damage.has_inserts) = (INSERTED, true),
            Op::Delete => (marks, damage.has_deletes) = (0, damage.has_deletes || is_selected),
            _ => {}
        }
        for column in row.changed() {
            if class(Some(column)) == EventClass::Selected {
                is_selected = true;
                marks |= bit(column);
                damage.columns.insert(column.number);
            } else if !self.deltas.contains(&(table, column.number)) {
                marks &= !bit(column);
            }
        }
        let counts = |marks: u64| u64::from(marks != 0 && marks & INSERTED == 0);
        damage.rows = (damage.rows + counts(marks)).saturating_sub(counts(had));
        if let Some(key) = before.filter(|_| had != 0) {
            followed.marks.set(key, 0)?;
        }
        if let Some(after) = row.change.after.as_ref().filter(|_| marks != 0) {
            followed.marks.set(row.identity(after), marks)?;
            followed.keys.add(table, || {
                let names = row.top.key_names();
                let values: Vec<_> = names.iter().map(|name| row.named(after, name)).collect::<Option<_>>()?;
                Some((names, key_hash(values)))
            });
        }
        if let Some(key) = before.filter(|_| is_selected && row.op() == Op::Delete) {
            followed.deleted.set(key, 1)?;
        }
        if is_selected {
            self.note_unmarking(catalog, row)?;
            self.note_values(row)
        } else if is_later {
            let had = had | self.possible_marks(catalog, row)?;
            self.find_derived(catalog, (txn, row), had, found);
            self.judge(catalog, (txn, row), had, found)
        } else {
            Ok(())
        }
    }

    fn note_values(&mut self, row: &SentRow) -> Result<()> {
        let (table, followed) = (row.top.oid, self.followed.as_mut().expect("rows are followed"));
        for (_, column) in self.looked_up.iter().filter(|(own, _)| *own == table) {
            for value in row.images().filter_map(|image| row.named(image, column)) {
                followed.values.set(value_key(table, column, value), 1)?;
            }
        }
        let Some((before, after)) = row.change.before.as_ref().zip(row.change.after.as_ref()) else { return Ok(()) };
        for (reference, n) in
            followed.references.iter().zip(0_u128..).filter(|(reference, _)| reference.parent == table)
        {
            let [old, new] = [before, after].map(|image| row.link(image, &reference.referenced));
            if let Some(new) = new.filter(|new| old != Some(*new)) {
                followed.values.set(new ^ n, 1)?;
                self.tables.entry(table).or_default().has_moved_keys = true;
            }
        }
        Ok(())
    }
}
