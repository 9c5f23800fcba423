//! Keeps track of which rows and cells are damaged, and finds later work that read, copied or purged them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Repair;
use super::findings::{Doubt, DoubtKind, Findings};
use crate::error::Result;
use crate::model::name::shown;
use crate::model::time::is_reading_of_clock;
use crate::model::{
    Catalog, ColumnDef, Counts, EventId, Named, Note, Oid, Op, Reference, SentRow, TableDef, Transaction, Triggers,
    Value, Xid, hash, text,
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
}

/// What is kept of the damaged rows, once some later transaction has made that necessary.
struct Followed {
    marks: HashFile,
    /// The values that they had in the columns which triggers look up, and the keys that the selection gave them.
    values: HashFile,
    /// By a row's image, the transaction that deleted it.
    deleted_by: HashFile,
    references: Vec<Reference>,
}

pub struct DamagedRows {
    repair: Repair,
    start: EventId,
    deltas: BTreeSet<(Oid, i16)>,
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
    hash(table.into(), [&Some(column.to_owned().into()), value])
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
    let mut sum = Counts::default();
    for (_, counts) in txn.counts.iter().filter(|(table, _)| catalog.root_at(*table, txn.events.start) == root) {
        counts.by_op().into_iter().for_each(|(op, n)| sum.add(op, n));
    }
    sum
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
            let deriving = self
                .triggers
                .of(catalog, table, at)
                .into_iter()
                .filter(|own| own.1.writes_any() || !own.1.assigns.is_empty());
            let named_at = |root: Oid| if self.replacements.copies.of(root).next().is_some() { self.start } else { at };
            let damaged = || self.tables.keys().filter_map(|root| catalog.def_at(*root, named_at(*root)));
            deriving
                .flat_map(|own| {
                    damaged().filter(|def| own.1.reads(def)).map(|def| (own.clone(), def.oid)).collect::<Vec<_>>()
                })
                .collect()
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
            self.followed = Some(Followed { marks: file(), values: file(), deleted_by: file(), references });
            (self.tables, self.readers, self.filled) = Default::default();
            return None;
        }
        Some(self.followed.is_some() && (is_needed || follows_damage))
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
        }
        if is_selected {
            self.note_values(row)
        } else if is_later {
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

    /// A trigger that read damaged rows for this one, or a damaged key that it refers to.
    fn find_readers(
        &mut self,
        catalog: &Catalog,
        (txn, row): (&Transaction, &SentRow),
        found: &mut Findings,
    ) -> Result<()> {
        let readers = self.readers(catalog, row.change.layout.table, txn.events.start).to_vec();
        let followed = self.followed.as_mut().expect("rows are followed");
        for (trigger, read) in readers.iter().filter(|(trigger, _)| trigger.1.fires_for(row)) {
            let ((name, code), damage) = (&**trigger, &self.tables[read]);
            let Some(def) = catalog.def_at(*read, row.id) else { continue };
            let reads_damage = damage
                .columns
                .iter()
                .filter_map(|number| def.column(*number))
                .any(|column| code.mentions(&column.name));
            let lookups: Vec<_> =
                code.lookups.iter().filter(|(column, _)| def.column_named(column).is_some()).collect();
            let mut is_hit = lookups.is_empty() || damage.is_emptied;
            for (column, own) in lookups {
                for value in row.images().filter_map(|image| row.named(image, own)) {
                    is_hit |= followed.values.get(value_key(*read, column, value))? != 0;
                }
            }
            if is_hit && (reads_damage || damage.has_inserts || damage.has_deletes || damage.is_emptied) {
                let written = catalog
                    .current()
                    .find(|table| code.writes(table).next().is_some())
                    .map_or(row.top, |table| &**table);
                let problem = format!("holds what {name} later worked out from damaged rows of {}", def.qualified());
                found.add(
                    &Doubt::new(DoubtKind::DerivedValue, format!("table {}", written.qualified()), problem),
                    txn.xid,
                    Some(row),
                );
            }
        }
        let Some(after) = row.change.after.as_ref().filter(|_| self.repair == Repair::Redo) else { return Ok(()) };
        for (reference, n) in
            followed.references.iter().zip(0_u128..).filter(|(reference, _)| reference.child == row.top.oid)
        {
            let old = row.change.before.as_ref().and_then(|before| row.link(before, &reference.columns));
            if let Some(new) = row.link(after, &reference.columns).filter(|new| old != Some(*new))
                && followed.values.get(new ^ n)? != 0
            {
                let problem = format!(
                    "later referred to keys that the work which is left out gave to rows of {}",
                    catalog.name(reference.parent)
                );
                found.add(
                    &Doubt::new(DoubtKind::ReferenceMoved, format!("table {}", row.top.qualified()), problem),
                    txn.xid,
                    Some(row),
                );
            }
        }
        Ok(())
    }

    /// A trigger that named a damaged cell of its own row, and then wrote. One that takes the row whole only keeps a record.
    fn find_derived(&self, catalog: &Catalog, (txn, row): (&Transaction, &SentRow), marks: u64, found: &mut Findings) {
        if marks == 0 || marks & INSERTED != 0 {
            return;
        }
        let is_damaged = |name: &String| {
            row.top
                .column_named(name)
                .is_some_and(|column| marks & bit(column) != 0 && row.changed().all(|own| own != column))
        };
        for trigger in
            self.triggers.of(catalog, row.change.layout.table, row.id).iter().filter(|own| own.1.fires_for(row))
        {
            let (name, code) = &**trigger;
            let sets_own = code.assigns.iter().any(|(assigned, sources)| {
                let is_sound = |column: &ColumnDef| column.name == *assigned && marks & bit(column) == 0;
                sources.iter().any(is_damaged) && row.changed().any(is_sound)
            });
            let mut others = txn.tables().filter_map(|table| catalog.def_at(catalog.root_at(table, row.id), row.id));
            let other =
                others.find(|table| code.writes(table).next().is_some() && code.own_columns.iter().any(is_damaged));
            if let Some(written) = other.map(|table| &**table).or(sets_own.then_some(row.top)) {
                let problem =
                    format!("holds what {name} later worked out from damaged rows of {}", row.top.qualified());
                found.add(
                    &Doubt::new(DoubtKind::DerivedValue, format!("table {}", written.qualified()), problem),
                    txn.xid,
                    Some(row),
                );
            }
        }
    }

    /// A later change to a table that has damage. `marks` are those that the row had.
    fn judge(
        &mut self,
        catalog: &Catalog,
        (txn, row): (&Transaction, &SentRow),
        marks: u64,
        found: &mut Findings,
    ) -> Result<()> {
        let table = row.top;
        let mut add = |kind, column: Option<&ColumnDef>, problem: &str| {
            let object = column.map_or(format!("table {}", table.qualified()), |column| {
                format!("column {}.{}", table.qualified(), shown(&column.name))
            });
            found.add(&Doubt::new(kind, object, problem), txn.xid, Some(row));
        };
        let is_redo = self.repair == Repair::Redo;
        let is_damaged = |column: &&ColumnDef| marks & bit(column) != 0 && marks & INSERTED == 0;
        let whole = || hash(table.oid.into(), row.image());
        match row.op() {
            Op::Insert
                if is_redo
                    && self.followed.as_mut().expect("rows are followed").deleted_by.get(whole())? == txn.xid.0 =>
            {
                add(DoubtKind::Copied, None, "had damaged rows deleted and inserted again, with their damage")
            }
            Op::Delete if marks != 0 => {
                if let Some(archive) = self.archive(catalog, txn, row) {
                    add(DoubtKind::Copied, None, &format!("had damaged rows moved to {}", archive.qualified()));
                }
                let counts = counts_in(catalog, txn, catalog.root_at(row.change.layout.table, row.id));
                let damage = self.tables.entry(table.oid).or_default();
                if counts.inserts > 0 {
                    self.followed.as_mut().expect("rows are followed").deleted_by.set(whole(), txn.xid.0)?;
                    damage.has_inserts = true;
                } else if marks & INSERTED == 0 {
                    damage.purged += 1;
                    let is_new =
                        damage.purges.len() < 100 && damage.purges.last().is_none_or(|(xid, _)| *xid != txn.xid);
                    damage.purges.extend(is_new.then_some((txn.xid, counts.deletes)));
                }
            }
            Op::Update if table.columns.iter().any(|column| is_damaged(&column)) => {
                let is_absolute = |column: &&ColumnDef| !self.deltas.contains(&(table.oid, column.number));
                if is_redo
                    && row.change.before == row.change.after
                    && table.columns.iter().filter(is_damaged).any(|own| is_absolute(&own))
                {
                    add(
                        DoubtKind::ValueConfirmed,
                        None,
                        "had damaged rows written later without a change, which may have meant the bad values",
                    );
                }
                for column in row.changed() {
                    let Some(value @ Some(_)) = row.written(column.number) else { continue };
                    let holds_it = |damaged: &ColumnDef| row.value(row.image(), damaged.number) == Some(value);
                    if is_damaged(&column) {
                        let is_stamp = text(value).is_some_and(|text| is_reading_of_clock(&text, txn.time));
                        if is_redo && is_absolute(&column) && !is_stamp {
                            add(
                                DoubtKind::CellChanged,
                                Some(column),
                                "was written later where it was damaged, and the new values may rest on the bad ones",
                            );
                        }
                    } else if self.is_new(catalog, table.oid, column)
                        && table.columns.iter().filter(is_damaged).any(holds_it)
                    {
                        add(DoubtKind::Copied, Some(column), "was later filled with damaged values");
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Another table with all of the row's columns, into which the transaction inserts by itself and not through a trigger.
    fn archive<'a>(&self, catalog: &'a Catalog, txn: &Transaction, row: &SentRow) -> Option<&'a TableDef> {
        let filled = txn
            .counts
            .iter()
            .filter(|(_, counts)| counts.inserts > 0)
            .map(|(table, _)| catalog.root_at(*table, row.id));
        let mut others = filled
            .filter(|table| self.root(catalog, *table, row.id) != row.top.oid)
            .filter_map(|table| catalog.def_at(table, row.id));
        let is_like = |other: &TableDef| {
            row.top.columns.iter().all(|column| column.generated || other.column_named(&column.name).is_some())
        };
        let is_audit = |other: &TableDef| {
            self.triggers
                .of(catalog, row.change.layout.table, row.id)
                .iter()
                .any(|own| own.1.writes(other).next().is_some())
        };
        others.find(|other| is_like(other) && !is_audit(other)).map(|other| &**other)
    }

    /// The damaged tables as the selection found them, each with a table of this transaction that has its name or is it.
    fn namesakes<'a>(&self, catalog: &'a Catalog, txn: &'a Transaction) -> Vec<(&'a TableDef, &'a TableDef)> {
        let altered = txn.schema_changes().flat_map(|change| change.touched()).collect::<BTreeSet<_>>();
        let altered = altered.into_iter().filter_map(|table| catalog.def_at(table, txn.events.end - 1));
        let pairs = altered.flat_map(|now| {
            self.tables.keys().filter_map(move |table| Some((&**catalog.def_at(*table, self.start)?, &**now)))
        });
        pairs
            .filter(|(then, now)| {
                self.replacements.copies.first_original(now.oid).is_none_or(|original| original.oid != then.oid)
            })
            .filter(|(then, now)| then.oid == now.oid || (&then.schema, &then.name) == (&now.schema, &now.name))
            .collect()
    }

    fn may_replace(&self, catalog: &Catalog, txn: &Transaction) -> bool {
        self.namesakes(catalog, txn)
            .into_iter()
            .any(|(then, now)| then.oid != now.oid || replaced(then, now).next().is_some())
    }

    /// A damaged table or column whose name the transaction gives to a copy.
    pub fn find_replacements(
        &self,
        catalog: &Catalog,
        txn: &Transaction,
        classes: &EventClasses,
        found: &mut Findings,
    ) {
        if self.followed.is_none() || classes.involve(txn) || txn.mark().is_some() {
            return;
        }
        for (then, now) in self.namesakes(catalog, txn) {
            let damage = &self.tables[&then.oid];
            let lacks_rows = damage.has_deletes || damage.is_emptied;
            // What the selection itself dropped or renamed is a matter of the schema.
            if catalog.versions_from(then.oid, self.start).iter().any(|version| classes.selected.has(version.since)) {
                continue;
            } else if then.oid != now.oid
                && self.filled.contains(&now.oid)
                && (lacks_rows || damage.has_inserts || damage.rows > 0)
            {
                let problem = "was later replaced by a copy, which holds the damage";
                found.add(&Doubt::new(DoubtKind::Copied, format!("table {}", now.qualified()), problem), txn.xid, None);
            }
            for column in replaced(then, now).filter(|_| then.oid == now.oid && damage.was_updated_later) {
                if lacks_rows || damage.columns.contains(&column.number) {
                    let object = format!("column {}.{}", now.qualified(), shown(&column.name));
                    found.add(
                        &Doubt::new(
                            DoubtKind::Copied,
                            object,
                            "was later replaced by a twin that was filled after the damage",
                        ),
                        txn.xid,
                        None,
                    );
                }
            }
        }
    }

    /// Some damaged rows go in the ordinary course of things. It is a sign if nothing else is left to repair, or if one
    /// transaction took just those.
    pub fn find_purges(&self, catalog: &Catalog, classes: &EventClasses, found: &mut Findings) {
        let is_spent =
            |damage: &Damage| damage.rows == 0 && !damage.has_inserts && !damage.has_deletes && !damage.is_emptied;
        let has_commands = catalog.objects.commands.range(self.start..).any(|(at, _)| classes.selected.has(*at));
        let is_all = self.tables.values().all(is_spent) && !has_commands;
        for (table, damage) in self.tables.iter().filter(|(_, damage)| damage.rows == 0 && classes.already_undone == 0)
        {
            let is_sweep = damage.purged > 1 && matches!(damage.purges[..], [(_, deletes)] if deletes == damage.purged);
            let problem = "has since lost every row that was damaged, perhaps because of the damage";
            let doubt = Doubt::new(DoubtKind::Purged, format!("table {}", catalog.name(*table)), problem);
            damage.purges.iter().filter(|_| is_all || is_sweep).for_each(|(xid, _)| found.add(&doubt, *xid, None));
        }
    }
}

/// The columns whose names belong to others now.
fn replaced<'a>(then: &'a TableDef, now: &'a TableDef) -> impl Iterator<Item = &'a ColumnDef> {
    then.columns.iter().filter(|old| now.column_named(&old.name).is_some_and(|new| then.column(new.number).is_none()))
}
