//! Later writes that put back a value which an undo took out, as an ORM does when it saves an object loaded before.
//!
//! The undo's own row changes say what it took out. A relapse is open until its cell changes again, or its row goes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use roaring::RoaringTreemap;
use tokio_util::sync::CancellationToken;

use super::migrations::version_tables;
use crate::error::{Code, Error, Result};
use crate::journal::{Entry, Event, View, Window};
use crate::model::{Catalog, ChangeSet, EventId, Image, Mark, Oid, SentRow, Transaction, Value, Xid, hash};
use crate::spill::HashFile;

const MEMORY: usize = 4 << 20;
/// Stands for the column where a whole row has come back.
const WHOLE_ROW: i16 = 0;

/// What an undo goes by: its job or, for a script, its plan.
pub fn undo_name(mark: &Mark) -> &String {
    mark.job.as_ref().unwrap_or(&mark.plan)
}

pub struct Relapses {
    /// Each with the first event of its first transaction.
    undos: Vec<(String, EventId)>,
    /// By top table, the columns that they wrote.
    watched: BTreeMap<Oid, BTreeSet<i16>>,
    /// A row's identity gives its number. With a column that gives its open relapse, and with a value too the undo.
    rows: HashFile,
    last_row: u64,
    /// By undo and column.
    open: BTreeMap<(usize, i16), RoaringTreemap>,
    pub cursor: EventId,
}

fn cell(row: u64, column: i16) -> u128 {
    hash(row << 16 | u64::from(column as u16), [&None])
}

fn taken_out(row: u64, column: i16, value: &Value) -> u128 {
    hash(row << 16 | u64::from(column as u16), [&None, value])
}

impl Relapses {
    pub fn new(start: EventId, scratch: &Path) -> Self {
        let (undos, watched, last_row, open) = Default::default();
        Self { undos, watched, rows: HashFile::new(scratch.into(), MEMORY), last_row, open, cursor: start }
    }

    /// The open relapses of one undo, by its job or its plan, with their transactions.
    pub fn of(view: &View, typed: &str) -> Result<(ChangeSet, BTreeSet<Xid>)> {
        let is_it = |mark: &Mark| mark.plan == typed || mark.job.as_deref() == Some(typed);
        let own = |undo: &Transaction| undo.mark().is_some_and(|(_, mark)| is_it(mark));
        let Some(first) = view.history().undos.iter().find(|undo| own(undo)) else {
            return Err(Error::usage(Code::UnknownJob, format!("the journal has no undo by {typed}"))
                .hint("name a job that has executed an undo; `walback job list` shows them"));
        };
        if first.events.start < view.horizon().event {
            return Err(view.horizon().refusal(&format!("the journal no longer holds {typed}")));
        }
        let (mut changes, mut xids) = (ChangeSet::default(), BTreeSet::new());
        let mut relapses = Self::new(first.events.start, &view.scratch());
        if view.history().standing(&changes).0.iter().any(|(_, mark)| is_it(mark)) {
            relapses.advance(view, &is_it, &CancellationToken::new())?;
        }
        for ((_, column), ids) in &relapses.open {
            ids.iter().for_each(|id| {
                if *column == WHOLE_ROW { changes.insert(id) } else { changes.insert_cell(id, *column) }
            });
        }
        let ids = changes.ids();
        for entry in view.holders(&ids)? {
            xids.insert(entry?.txn.xid);
        }
        Ok((changes, xids))
    }

    /// Each undo that has open relapses, with the number of such row changes.
    pub fn counts(&self) -> impl Iterator<Item = (&String, u64)> {
        let count = |undo: usize| {
            let own = self.open.range((undo, i16::MIN)..=(undo, i16::MAX));
            own.fold(RoaringTreemap::new(), |all, (_, ids)| all | ids).len()
        };
        self.undos.iter().enumerate().map(move |(at, (name, _))| (name, count(at))).filter(|(_, n)| *n > 0)
    }

    /// Reads on to the end of the journal, and takes up the undos that are `watched`.
    pub fn advance(&mut self, view: &View, watched: &dyn Fn(&Mark) -> bool, cancel: &CancellationToken) -> Result<()> {
        let catalog = view.catalog();
        let versions = version_tables(view);
        for entry in view.entries(Window::from_event(self.cursor.max(view.horizon().event)))? {
            let entry = entry?;
            let txn = &entry.txn;
            let undo = txn.mark().filter(|(_, mark)| watched(mark)).map(|(_, mark)| {
                let name = undo_name(mark);
                self.undos.iter().position(|(known, _)| known == name).unwrap_or_else(|| {
                    self.undos.push((name.clone(), txn.events.start));
                    self.undos.len() - 1
                })
            });
            if undo.is_some() || self.concerns(catalog, txn) {
                self.transaction(catalog, &entry, undo, &versions, cancel)?;
            }
        }
        self.cursor = view.end();
        Ok(())
    }

    fn concerns(&self, catalog: &Catalog, txn: &Transaction) -> bool {
        txn.counts.iter().any(|(table, counts)| {
            let root = catalog.root(*table);
            let (Some(columns), Some(top)) = (self.watched.get(&root), catalog.def_at(root, txn.events.start)) else {
                return false;
            };
            let matters = |number: i16| {
                columns.contains(&number) || top.key.as_ref().is_none_or(|key| key.columns.contains(&number))
            };
            counts.inserts > 0 && columns.contains(&WHOLE_ROW)
                || counts.deletes > 0
                || txn.changed_in(*table).iter().any(|changed| root != *table || matters(changed.column))
        })
    }

    fn transaction(
        &mut self,
        catalog: &Catalog,
        entry: &Entry,
        undo: Option<usize>,
        versions: &BTreeSet<Oid>,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let txn = &entry.txn;
        // A migration that runs again does so on purpose.
        let is_meant = txn.mark().is_some()
            || txn.schema_changes().next().is_some()
            || txn.truncated().next().is_some()
            || txn.tables().any(|table| versions.contains(&table));
        for event in entry.events() {
            let (id, Event::Row(change)) = event? else { continue };
            if cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
            // An undo adds a table's key after its rows.
            let as_of = if undo.is_some() { txn.events.end - 1 } else { id };
            let Some(row) = SentRow::new(catalog, as_of, &change).filter(|row| !versions.contains(&row.top.oid)) else {
                continue;
            };
            if undo.is_none() && !self.watched.contains_key(&row.top.oid) {
                continue;
            }
            let identity = row.identity(change.before.as_ref().unwrap_or(row.image()));
            let number = match self.rows.get(identity)? {
                0 if undo.is_some() && change.before.is_some() => self.last_row + 1,
                0 => continue,
                number => number,
            };
            self.last_row = self.last_row.max(number);
            let moved = row.identity(row.image());
            if moved != identity {
                self.rows.set(identity, 0)?;
            }
            self.rows.set(moved, number)?;
            self.close(number, &row)?;
            match undo {
                Some(undo) => self.take_out(catalog, undo, number, &row)?,
                None if !is_meant => self.look(id, number, &row)?,
                None => {}
            }
        }
        Ok(())
    }

    /// The columns of a whole row that tell whether another is the same again.
    fn telling<'r>(row: &SentRow<'r>, image: &'r Image) -> impl Iterator<Item = (i16, &'r Value)> {
        let row = *row;
        let is_key = move |number: i16| row.top.key.as_ref().is_some_and(|key| key.columns.contains(&number));
        let others = row.top.columns.iter().filter(move |column| !is_key(column.number));
        others.filter_map(move |column| Some((-column.number, row.named(image, &column.name)?)))
    }

    fn take_out(&mut self, catalog: &Catalog, undo: usize, number: u64, row: &SentRow) -> Result<()> {
        let Some(before) = &row.change.before else { return Ok(()) };
        let watched = self.watched.entry(row.top.oid).or_default();
        let mut values: Vec<(i16, &Value)> = Vec::new();
        if row.change.after.is_none() {
            watched.insert(WHOLE_ROW);
            values.extend(Self::telling(row, before).chain([(WHOLE_ROW, &None)]));
        }
        let then = catalog.def_at(row.top.oid, self.undos[undo].1.saturating_sub(1));
        for column in row.changed().filter(|column| !column.generated) {
            let Some(value) = row.named(before, &column.name) else { continue };
            let has_come_back = then.is_none_or(|then| then.column(column.number).is_none());
            if !has_come_back || *value != column.missing.as_ref().map(|text| catalog.encoding.value(text)) {
                watched.insert(column.number);
                values.push((column.number, value));
            }
        }
        for (column, value) in values {
            self.rows.set(taken_out(number, column, value), undo as u64 + 1)?;
        }
        Ok(())
    }

    fn close(&mut self, number: u64, row: &SentRow) -> Result<()> {
        let columns: Vec<i16> = match row.change.after {
            _ if self.open.is_empty() => Vec::new(),
            None => self.watched.get(&row.top.oid).into_iter().flatten().copied().collect(),
            Some(_) => row.changed().map(|column| column.number).collect(),
        };
        for column in columns {
            if let Some(id) = self.rows.get(cell(number, column))?.checked_sub(1) {
                self.open.iter_mut().filter(|((_, own), _)| *own == column).for_each(|(_, ids)| _ = ids.remove(id));
            }
        }
        Ok(())
    }

    fn look(&mut self, id: EventId, number: u64, row: &SentRow) -> Result<()> {
        let Some(after) = &row.change.after else { return Ok(()) };
        let mut written: Vec<(i16, &Value)> =
            row.changed().filter_map(|column| Some((column.number, row.named(after, &column.name)?))).collect();
        if row.change.before.is_none() {
            // The save that brings a row back usually changes something in it too.
            let mut balance = 0;
            for (column, value) in Self::telling(row, after) {
                balance += if self.rows.get(taken_out(number, column, value))? == 0 { -1 } else { 1 };
            }
            written.extend((balance >= 0).then_some((WHOLE_ROW, &None)));
        }
        for (column, value) in written {
            if let Some(undo) = self.rows.get(taken_out(number, column, value))?.checked_sub(1) {
                self.rows.set(cell(number, column), id + 1)?;
                self.open.entry((undo as usize, column)).or_default().insert(id);
            }
        }
        Ok(())
    }
}
