//! A table's rows as the journal has them: all, or only those that the damage wrote.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use roaring::{RoaringBitmap, RoaringTreemap};

use super::difference::{Difference, Found};
use super::file::{Damage, Row, RowFile};
use super::layout::{Key, Layouts, converted, digest, key_positions, stored};
use super::reading::{CHUNK, Table};
use crate::error::{Error, Result};
use crate::model::{ColumnDef, Oid, TableDef, Xid};
use crate::rescue::wal::Trail;
use crate::spill::HashFile;

pub const INDEX_MEMORY: usize = 52 << 20;

/// Which rows a reading looks at.
pub enum Scope<'a> {
    /// All that the mirror follows. The trail, if there is one, is asked for only once a row has left.
    All(Option<&'a mut dyn FnMut() -> Result<Option<Trail>>>),
    /// Just those that a complete trail has, which begins with the table as it is in an earlier state.
    Written(Trail, &'a Table<'a>),
    Keys(Vec<Key>),
}

pub struct Mirror {
    pub(super) scratch: PathBuf,
    pub(super) layouts: Layouts,
    pub(super) file: Option<Oid>,
    pub(super) rows: RowFile,
    /// Where `rows` has the versions that count, and their places.
    pub(super) alive: RoaringTreemap,
    pub(super) places: RoaringTreemap,
    /// Transactions that had committed at its last whole reading. They make no new versions, so a row of theirs at one
    /// of `places` is ours.
    pub(super) writers: RoaringBitmap,
    /// That of that reading, if it is known.
    pub(super) horizon: Option<Xid>,
    pub is_whole: bool,
    pub is_damaged: bool,
    /// The rows whose keys the damage has given up, until those are looked up in the live table.
    pub(super) vacated: RowFile,
    pub(super) by_key: Option<HashFile>,
    /// The command that took or recomputed a value in every row.
    pub loss: Option<Damage>,
}

impl Mirror {
    /// Without any rows yet.
    pub fn new(table: &Table, is_whole: bool, scratch: &Path) -> Self {
        let (alive, places, writers, horizon, by_key, loss, is_damaged) = Default::default();
        let layouts = Layouts { defs: vec![table.def.clone()], encoding: table.encoding };
        let (rows, vacated) = (RowFile::new(scratch), RowFile::new(scratch));
        let (scratch, file) = (scratch.to_owned(), table.file);
        Self {
            scratch,
            layouts,
            file,
            rows,
            alive,
            places,
            writers,
            horizon,
            is_whole,
            is_damaged,
            vacated,
            by_key,
            loss,
        }
    }

    pub fn def(&self) -> &Arc<TableDef> {
        self.layouts.last()
    }

    pub(super) fn key_of(&self, row: &Row) -> Result<Key> {
        let mut image = self.layouts.image(row)?;
        Ok(key_positions(self.def()).into_iter().map(|at| image[at].take()).collect())
    }

    pub(super) fn add(&mut self, row: &Row) -> Result<()> {
        let at = self.rows.push(row)?;
        self.alive.insert(at);
        self.places.insert(row.place.0);
        if self.by_key.is_some() {
            let key = digest(&self.key_of(row)?);
            self.by_key.iter_mut().try_for_each(|index| index.set(key, at + 1))?;
        }
        Ok(())
    }

    /// Takes in all the rows of the table that it was made from, and shows each line to `copy`.
    pub fn fill(&mut self, table: &Table, mut copy: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.horizon = Some(table.horizon()?);
        table.all(None, |row| {
            self.writers.insert(row.writer);
            copy(&row.line).and_then(|()| self.add(row))
        })
    }

    /// Takes in the rows that a trail begins with, from the table as it was before.
    fn adopt(&mut self, table: &Table, trail: &Trail) -> Result<()> {
        if self.is_whole {
            return Ok(());
        }
        table.at((&trail.origins - &self.places).into_iter(), |row| {
            self.writers.insert(row.writer);
            row.layout = self.layouts.number();
            self.add(row)
        })
    }

    /// From now on it follows only the damaged rows.
    pub fn narrow(&mut self) -> Result<()> {
        let (alive, mut rows) =
            (std::mem::take(&mut self.alive), std::mem::replace(&mut self.rows, RowFile::new(&self.scratch)));
        (self.places, self.writers, self.by_key, self.is_whole) = Default::default();
        rows.each(|at, row| match row.damage {
            Some(_) if alive.contains(at) => {
                self.writers.insert(row.writer);
                self.add(row)
            }
            _ => Ok(()),
        })
    }

    /// From now on it follows all the rows of the table that it is level with.
    pub fn widen(&mut self, table: &Table) -> Result<()> {
        if std::mem::replace(&mut self.is_whole, true) {
            return Ok(());
        }
        self.horizon = Some(table.horizon()?);
        table.all(None, |row| {
            self.writers.insert(row.writer);
            row.layout = self.layouts.number();
            if self.places.contains(row.place.0) { Ok(()) } else { self.add(row) }
        })
    }

    /// Where it has the rows at these places.
    fn offsets(&mut self, places: &RoaringTreemap) -> Result<RoaringTreemap> {
        let mut found = RoaringTreemap::new();
        if self.places.is_subset(places) {
            return Ok(self.alive.clone());
        } else if !places.is_empty() {
            self.rows.each(|at, row| {
                Ok(found.extend((self.alive.contains(at) && places.contains(row.place.0)).then_some(at)))
            })?;
        }
        Ok(found)
    }

    fn with_keys(&mut self, keys: &[Key]) -> Result<RoaringTreemap> {
        let mut index = match self.by_key.take() {
            Some(index) => index,
            None => {
                let mut index = HashFile::new(self.scratch.clone(), INDEX_MEMORY / 4);
                for at in self.alive.clone() {
                    let row = self.rows.get(at)?;
                    index.set(digest(&self.key_of(&row)?), at + 1)?;
                }
                index
            }
        };
        let mut found = RoaringTreemap::new();
        for key in keys {
            found.extend(index.get(digest(key))?.checked_sub(1).filter(|at| self.alive.contains(*at)));
        }
        self.by_key = Some(index);
        Ok(found)
    }

    /// Compares it with the table as a session sees that. It changes only when the result is applied.
    pub fn compare(&mut self, table: &Table, scope: Scope) -> Result<Difference> {
        let old = self.def().clone();
        let keeps_versions = table.file.is_some() && table.file == self.file;
        // A generated column can become a stored one.
        let is_unknown =
            |new: &ColumnDef| old.column(new.number).is_some_and(|old| old.generated || converted(old, new));
        let keeps_lines = keeps_versions && !stored(&table.def).any(is_unknown);
        let mut found = Found::new(self, table, keeps_versions);
        match scope {
            Scope::Keys(keys) if keeps_lines => {
                found.leaving = self.with_keys(&keys)?;
                table.with_keys(&keys, |row| found.arrive(row))?;
            }
            Scope::Written(trail, earlier) if keeps_lines => {
                std::thread::scope(|scope| {
                    let arrivals = scope.spawn(|| table.at(trail.ends.iter(), |row| found.arrive(row)));
                    self.adopt(earlier, &trail).and(arrivals.join().expect("a reading does not panic"))
                })?;
                found.leaving = self.offsets(&trail.origins)?;
                (found.trail, found.is_whole) = (Some(trail), true);
            }
            scope => {
                if let Scope::Written(trail, earlier) = &scope {
                    self.adopt(earlier, trail)?;
                }
                found.is_whole = true;
                found.horizon = Some(table.horizon()?);
                let left = self.find_left(table, keeps_lines, &mut found)?;
                found.leaving = self.offsets(&left)?;
                found.trail = match scope {
                    Scope::Written(trail, _) if keeps_versions => Some(trail),
                    Scope::All(Some(trail)) if keeps_versions && !left.is_empty() => trail()?,
                    _ => None,
                };
                if !self.is_whole {
                    self.look_up(table, &left, &mut found)?;
                }
            }
        }
        found.pair(self)
    }

    /// The places that its rows have left. Of a whole table it takes the new rows too.
    fn find_left(&self, table: &Table, keeps_lines: bool, found: &mut Found) -> Result<RoaringTreemap> {
        let mut left = self.places.clone();
        if self.is_whole {
            let mut unread = RoaringTreemap::new();
            table.all(self.horizon.filter(|_| keeps_lines), |row| {
                if keeps_lines && self.writers.contains(row.writer) && left.remove(row.place.0) {
                    return Ok(());
                }
                if row.line.is_empty() { Ok(_ = unread.insert(row.place.0)) } else { found.arrive(row) }
            })?;
            table.at(unread.into_iter(), |row| found.arrive(row))?;
        } else if keeps_lines {
            left.clear();
            table.left(self.places.iter(), &self.writers, |place| _ = left.insert(place.0))?;
        }
        Ok(left)
    }

    /// Takes the rows that those which have left have become, and the rows that have taken vacated keys.
    fn look_up(&mut self, table: &Table, left: &RoaringTreemap, found: &mut Found) -> Result<()> {
        let (traced, ends) = found.trail.as_mut().map(|trail| trail.ends_of(left)).transpose()?.unwrap_or_default();
        table.at(ends.into_iter(), |row| found.arrive(row))?;
        // Those of a trail that ends early may have moved on.
        let is_traced = found.arrived.len() == traced.len();
        let mut keys = Vec::new();
        let mut ask = |key: Option<Key>, found: &mut Found| {
            let is_last = key.is_none();
            keys.extend(key);
            if is_last || keys.len() >= CHUNK {
                table.with_keys(&std::mem::take(&mut keys), |row| found.arrive(row))?;
            }
            Ok::<_, Error>(())
        };
        for at in found.leaving.clone() {
            let row = self.rows.get(at)?;
            if !is_traced || !traced.contains(row.place.0) {
                ask(Some(self.key_of(&row)?), found)?;
            }
        }
        let mut vacated = std::mem::replace(&mut self.vacated, RowFile::new(&self.scratch));
        vacated.each(|_, row| ask(Some(self.key_of(row)?), found))?;
        ask(None, found)
    }
}
