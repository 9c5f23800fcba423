//! What the other side of a two-way pair has written here since the changes that are still to be sent.
//!
//! The two followers take turns, and each compares whole rows before it writes. So once the other side has come to a
//! row, all that is left to send of it is in the note that it left, and without a note nothing is. Sending the earlier
//! changes too would cross the two writes, and leave the sides different.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use roaring::RoaringTreemap;
use rustc_hash::{FxHashMap, FxHashSet};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::collision::Winners;
use crate::error::Result;
use crate::journal::{Entry, Event, View, Window};
use crate::model::relay::image;
use crate::model::{
    Catalog, EventId, Image, Note, Oid, Relay, Retyping, RowChange, SchemaChange, Standing, TableDef, Transaction,
    Value, any_within,
};
use crate::repair::TableShape;
use crate::spill::HashFile;

/// Names a row by its table's top and its key, whatever the order of the columns.
pub type RowKey = u128;

/// Under a row's key with these, the file has one past the id of: its last write or note from the other side, the last
/// of those that left both sides alike, and its first change since that is set aside.
const VISITED: u128 = 0;
const AGREED: u128 = 1;
const WAITING: u128 = 2;

pub fn key_of<'a>(root: Oid, cells: impl IntoIterator<Item = (i16, &'a Value)>) -> RowKey {
    let hash = |(number, value): (i16, &Value)| {
        xxh3_128_with_seed(value.as_deref().unwrap_or_default(), u64::from(root) << 16 | number as u64)
    };
    cells.into_iter().map(hash).fold(0, u128::wrapping_add)
}

pub fn key_in(shape: &TableShape, image: &Image) -> RowKey {
    key_of(shape.oid, shape.key.iter().map(|at| (shape.columns[*at].number, &image[*at])))
}

fn top(view: &View, table: Oid, id: EventId) -> Option<&Arc<TableDef>> {
    view.catalog().versions_from(view.catalog().root(table), id).first().map(|version| &version.def)
}

/// The keys that a journaled change had before and after. Empty for a table without one.
pub fn keys_of_change(view: &View, id: EventId, row: &RowChange) -> Vec<RowKey> {
    let key = |image: &Image| {
        let top = top(view, row.layout.table, id)?;
        let cell = |number: &i16| {
            let name = &top.column(*number)?.name;
            Some((*number, &image[row.layout.columns.iter().position(|sent| sent.name == *name)?]))
        };
        Some(key_of(top.oid, top.key.as_ref()?.columns.iter().map(cell).collect::<Option<Vec<_>>>()?))
    };
    row.before.iter().chain(&row.after).filter_map(key).collect()
}

pub fn key_of_note(view: &View, id: EventId, row: &Standing) -> Option<RowKey> {
    let top = top(view, row.table, id)?;
    let image = image(&row.there, view.catalog().encoding);
    let cells = top.columns.iter().filter(|column| !column.generated).map(|column| column.number).zip(&image);
    let key = top.key.as_ref()?;
    Some(key_of(top.oid, cells.filter(|(number, _)| key.columns.contains(number))))
}

pub struct PeerWrites {
    /// What settles a collision with them.
    pub winners: Winners,
    scratch: PathBuf,
    /// The events from `first` up to this have been looked at.
    first: EventId,
    pub scanned: EventId,
    /// One past the last event that anything here is about.
    end: EventId,
    rows: HashFile,
    contests: FxHashMap<RowKey, Vec<(i16, i64)>>,
    /// For each table, the other side's last TRUNCATE of it, and its last write to it.
    truncated: BTreeMap<Oid, EventId>,
    written: BTreeMap<Oid, EventId>,
    /// For each top table, the other side's last change to its columns; the last that converted values; and the last
    /// through which no earlier write can be carried.
    altered: BTreeMap<Oid, EventId>,
    converted: BTreeMap<Oid, EventId>,
    impassable: BTreeMap<Oid, EventId>,
    /// The other side's commands, each with the end of its transaction.
    commands: BTreeMap<EventId, EventId>,
    /// The target's tables whose schema change may be on its way here, and whether it is sure to arrive.
    pub awaited: BTreeSet<Oid>,
    pub can_wait: bool,
    unfed: BTreeMap<Oid, Vec<i16>>,
}

impl PeerWrites {
    pub fn new(scratch: &Path, first: EventId, winners: Winners) -> Self {
        let (contests, truncated, written, altered, converted, impassable, commands, awaited, can_wait, unfed) =
            Default::default();
        let rows = HashFile::new(scratch.into(), 8 << 20);
        let scratch = scratch.into();
        Self {
            winners,
            scratch,
            first,
            scanned: first,
            end: 0,
            rows,
            contests,
            truncated,
            written,
            converted,
            altered,
            impassable,
            commands,
            awaited,
            can_wait,
            unfed,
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
            if entry.txn.is_from_peer() || any_within(waiting, &entry.txn.events) {
                self.take(view, &entry, waiting)?;
                self.end = self.end.max(entry.txn.events.end);
            }
        }
        self.scanned = view.end();
        Ok(())
    }

    fn take(&mut self, view: &View, entry: &Entry, waiting: &RoaringTreemap) -> Result<()> {
        let is_peer = entry.txn.is_from_peer();
        let mut compared = BTreeSet::new();
        let mut noted = FxHashSet::default();
        if is_peer {
            for (id, note) in entry.txn.notes.iter() {
                match note {
                    Note::Truncate(table) => _ = self.truncated.insert(*table, *id),
                    Note::Schema(change) => self.take_command(view.catalog(), &entry.txn, (*id, change)),
                    Note::Peer(Relay::Table { table, unfed }) => {
                        compared.insert(*table);
                        self.unfed.insert(*table, unfed.clone());
                    }
                    Note::Peer(Relay::Row(row)) => noted.extend(key_of_note(view, *id, row)),
                    _ => {}
                }
            }
        }
        let mut notes = entry.txn.notes.iter();
        for event in entry.events() {
            let (id, event) = event?;
            let (leaf, keys, visits, agrees) =
                match (&event, matches!(event, Event::Note).then(|| notes.next()).flatten()) {
                    (Event::Row(row), _) => {
                        self.written.extend(is_peer.then_some((row.layout.table, id)));
                        let keys = keys_of_change(view, id, row);
                        let agrees = !keys.iter().any(|key| noted.contains(key));
                        (row.layout.table, keys, compared.contains(&view.catalog().root(row.layout.table)), agrees)
                    }
                    (_, Some((_, Note::Peer(Relay::Row(row))))) if is_peer => {
                        let key = key_of_note(view, id, row);
                        if let Some(key) = key
                            && !row.contested.is_empty()
                        {
                            let known = self.contests.entry(key).or_default();
                            known.retain(|(column, _)| row.contested.iter().all(|(again, _)| again != column));
                            known.extend(&row.contested);
                        }
                        (row.leaf, key.into_iter().collect(), true, row.agrees())
                    }
                    _ => continue,
                };
            for key in keys {
                if visits {
                    self.rows.set(key ^ VISITED, id + 1)?;
                }
                if visits && agrees {
                    self.rows.set(key ^ AGREED, id + 1)?;
                }
                if waiting.contains(id) {
                    self.wait((leaf, key), id, &|id| waiting.contains(id))?;
                }
            }
        }
        Ok(())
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

    /// The other side's last write to the row or note of it.
    pub fn visited(&mut self, key: RowKey) -> Result<Option<EventId>> {
        Ok(if self.end == 0 { None } else { self.rows.get(key ^ VISITED)?.checked_sub(1) })
    }

    /// Whether a change to the row is set aside, and the sides have not agreed on it since.
    pub fn is_waiting(
        &mut self,
        (leaf, key): (Oid, RowKey),
        before: EventId,
        is_aside: &dyn Fn(EventId) -> bool,
    ) -> Result<bool> {
        let first = if self.end == 0 { 0 } else { self.rows.get(key ^ WAITING)? };
        let is_void = |first: EventId| self.truncated.get(&leaf).is_some_and(|at| (first..before).contains(at));
        Ok((1..=before).contains(&first)
            && !is_void(first)
            && first > self.rows.get(key ^ AGREED)?
            && is_aside(first - 1))
    }

    pub fn wait(
        &mut self,
        row @ (_, key): (Oid, RowKey),
        id: EventId,
        is_aside: &dyn Fn(EventId) -> bool,
    ) -> Result<()> {
        self.end = self.end.max(id + 1);
        Ok(if self.is_waiting(row, id, is_aside)? { Ok(()) } else { self.rows.set(key ^ WAITING, id + 1) }?)
    }

    pub fn contests(&self, key: RowKey) -> Vec<(i16, i64)> {
        self.contests.get(&key).cloned().unwrap_or_default()
    }

    pub fn is_truncated_after(&self, table: Oid, id: EventId) -> bool {
        self.truncated.get(&table).is_some_and(|at| *at > id)
    }

    pub fn is_written_after(&self, table: Oid, id: EventId) -> bool {
        self.written.get(&table).is_some_and(|at| *at > id)
    }

    /// The other side's last change to the table's columns, if that came after an event.
    pub fn alteration_after(&self, root: Oid, id: EventId) -> Option<EventId> {
        self.altered.get(&root).copied().filter(|at| *at > id)
    }

    pub fn is_converted_after(&self, root: Oid, id: EventId) -> bool {
        self.converted.get(&root).is_some_and(|at| *at > id)
    }

    pub fn is_impassable_after(&self, root: Oid, id: EventId) -> bool {
        self.impassable.get(&root).is_some_and(|at| *at > id)
    }

    /// `None` unless the command came from the other side.
    pub fn end_of_command(&self, at: EventId) -> Option<EventId> {
        self.commands.get(&at).copied()
    }

    /// The columns that the other side neither writes nor compares.
    pub fn unfed(&self, root: Oid) -> &[i16] {
        self.unfed.get(&root).map_or(&[], Vec::as_slice)
    }
}

/// When this side last wrote each of some cells before an event, in microseconds. Column 0 is any write to the row.
pub fn last_writes(
    view: &View,
    root: Oid,
    mut wanted: FxHashSet<(RowKey, i16)>,
    end: EventId,
) -> Result<FxHashMap<(RowKey, i16), i64>> {
    let tables = view.catalog().all().filter_map(<[_]>::last).filter(|last| last.def.root == root);
    let window =
        Window { events: 0..end, tables: Some(tables.map(|last| last.def.oid).collect()), ..Window::default() };
    let mut found = FxHashMap::default();
    let mut entries = view.entries(window)?;
    let keys: FxHashSet<RowKey> = wanted.iter().map(|(key, _)| *key).collect();
    while !wanted.is_empty()
        && let Some(entry) = entries.next_back().transpose()?
    {
        for event in entry.events().take_while(|_| !entry.txn.is_from_peer()) {
            let (id, Event::Row(row)) = event? else { continue };
            let own = keys_of_change(view, id, &row);
            let (Some(top), true) = (top(view, root, id), own.iter().any(|key| keys.contains(key))) else { continue };
            let kept = if own.first() == own.last() { row.before.as_ref().zip(row.after.as_ref()) } else { None };
            let changed = row
                .layout
                .columns
                .iter()
                .enumerate()
                .filter(|(at, _)| kept.is_none_or(|(old, new)| old[*at] != new[*at]));
            for column in
                changed.filter_map(|(_, sent)| top.column_named(&sent.name)).map(|column| column.number).chain([0])
            {
                let hit = own.iter().map(|key| (*key, column)).filter(|cell| wanted.remove(cell));
                found.extend(hit.map(|cell| (cell, entry.txn.time.timestamp_micros())));
            }
        }
    }
    Ok(found)
}
