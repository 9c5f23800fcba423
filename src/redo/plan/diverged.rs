//! The source's rows that are not simply themselves in the target: under another key, absent, or set aside.
//!
//! They are kept from one batch to the next, and found again from the ledger and the journal after a restart.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use roaring::RoaringBitmap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::ledger::Ledger;
use super::row::Row;
use crate::error::Result;
use crate::model::{ChangeSet, EventId, Image, Oid};
use crate::repair::{EventClasses, RowIdentity, TableShape};
use crate::rows::{Converter, SchemaMapping, TableShapes};
use crate::spill::{HashFile, RowId, Store};

/// What tells the rows of one of the source's tables apart, for as long as any of them has been followed.
pub struct Identity {
    table: Oid,
    pub columns: Vec<usize>,
    pub following: RowIdentity,
}

impl Identity {
    pub fn new(shapes: &TableShapes, ledger: &Ledger, shape: &TableShape) -> Self {
        let own = ledger.followed.iter().filter(|(table, _)| shapes.root(**table) == shape.oid);
        let since = own.map(|(_, first)| *first).min().unwrap_or(EventId::MAX);
        let family = shapes_since(&shapes.view, None, since).family(shape.oid);
        let (shape, following) = family
            .as_ref()
            .map_or((shape, RowIdentity::Image), |family| (&*family.shape, family.following_from(since)));
        let columns = if following == RowIdentity::Key { shape.key.clone() } else { shape.stable().collect() };
        Self { table: shape.oid, columns, following }
    }

    /// The key that a row has in the target, if it has another in the source.
    pub fn borrowed_key(&self, row: &Row) -> Option<u128> {
        let is_there = self.following == RowIdentity::Key && row.wanted && !row.gone && !row.unborn;
        (is_there && row.differs_in(|column| self.columns.contains(&column))).then(|| self.key(&row.want()))
    }

    pub fn key(&self, image: &Image) -> u128 {
        self.columns.iter().fold(self.table.into(), |hash: u128, column| match &image[*column] {
            None => xxh3_128_with_seed(&hash.to_le_bytes(), 0),
            Some(text) => xxh3_128_with_seed(text, hash as u64) ^ hash.rotate_left(64),
        })
    }
}

/// The tables as they are in the view, for rows from an event on.
pub fn shapes_since(view: &crate::journal::View, converter: Option<Rc<dyn Converter>>, since: EventId) -> TableShapes {
    let mut roles = EventClasses::new(view, &ChangeSet::default(), None);
    roles.start = since;
    TableShapes::through(view, Rc::new(SchemaMapping { classes: Some(roles), ..SchemaMapping::plain(view, converter) }))
}

pub struct DivergedRows {
    store: Store<Row>,
    /// How many of them stand for a row of the target with each key.
    claims: HashFile,
    living: RoaringBitmap,
    by_leaf: BTreeMap<Oid, RoaringBitmap>,
    /// The tables whose diverged rows could not be followed through a schema change.
    pub lost: BTreeSet<Oid>,
}

impl DivergedRows {
    pub fn new(scratch: &Path) -> Self {
        let (living, by_leaf, lost) = Default::default();
        Self { store: Store::new(scratch), claims: HashFile::new(scratch.into(), 4 << 20), living, by_leaf, lost }
    }

    pub fn is_empty(&self) -> bool {
        self.living.is_empty()
    }

    /// The first one under a key that is not `taken`, looking on from the one that was found last.
    pub fn find(&mut self, key: u128, from: Option<RowId>, taken: &RoaringBitmap) -> Result<Option<(RowId, Row)>> {
        let mut next = if from.is_some() { from } else { self.store.ends(key)?.map(|(first, _)| first) };
        while let Some(id) = next {
            if self.living.contains(id) && !taken.contains(id) {
                return Ok(Some((id, self.store.load(id)?)));
            }
            next = self.store.next(id)?;
        }
        Ok(None)
    }

    pub fn claims(&mut self, key: u128) -> Result<i64> {
        Ok(if self.is_empty() { 0 } else { self.claims.get(key)? as i64 })
    }

    fn claim(&mut self, identity: &Identity, row: &Row, by: i64) -> Result<()> {
        let key = match identity.following {
            RowIdentity::Key => identity.borrowed_key(row),
            _ => (row.had && !row.unborn).then(|| identity.key(&row.have())),
        };
        let Some(key) = key else { return Ok(()) };
        let count = self.claims.get(key)? as i64 + by;
        Ok(self.claims.set(key, count as u64)?)
    }

    /// Puts a settled row in the place of the one that it was taken from, if any.
    pub fn replace(&mut self, identity: &Identity, old: Option<RowId>, new: Option<&Row>) -> Result<()> {
        let mut place = None;
        if let Some(id) = old.filter(|id| self.living.remove(*id)) {
            let row = self.store.load(id)?;
            let key = identity.key(&row.image);
            self.claim(identity, &row, -1)?;
            self.by_leaf.entry(row.leaf).or_default().remove(id);
            place = new.filter(|new| identity.key(&new.image) == key).map(|_| id);
            self.living.extend(place);
            while self.store.ends(key)?.is_some_and(|(first, _)| !self.living.contains(first)) {
                self.store.pop(key)?;
            }
        }
        let Some(row) = new else { return Ok(()) };
        let id = place.unwrap_or_else(|| self.store.allocate());
        self.store.save(id, row)?;
        if place.is_none() {
            self.store.push(identity.key(&row.image), id)?;
        }
        self.living.insert(id);
        self.by_leaf.entry(row.leaf).or_default().insert(id);
        self.claim(identity, row, 1)
    }

    pub fn has_any_in(&self, table: Oid) -> bool {
        self.by_leaf.get(&table).is_some_and(|rows| !rows.is_empty())
    }
}
