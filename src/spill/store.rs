//! Keeps the followed rows on disk, and finds them by key.

use std::{marker::PhantomData, path::Path};

use serde::{Serialize, de::DeserializeOwned};

use super::hash_file::HashFile;
use super::pages::Spill;
use crate::error::Result;
use crate::model::{EventId, Spool};

/// Rows are numbered from 1 in the order that they were first touched.
pub type RowId = u32;

const MIB: usize = 1 << 20;

pub struct Store<Row> {
    records: Spill,
    records_end: u64,
    large_values: Spool,
    /// For each row: its record's offset, length and room, and the next row in its queue.
    slots: Spill,
    pub len: RowId,
    /// For each key, the first and last of the rows that have it. Only a multiset has more than one.
    queues: HashFile,
    /// Linked lists of selected events.
    links: Spill,
    links_len: u64,
    buffer: Vec<u8>,
    rows: PhantomData<Row>,
}

impl<Row: Serialize + DeserializeOwned> Store<Row> {
    pub fn new(dir: &Path) -> Self {
        Self {
            records: Spill::new(dir.into(), 8 * MIB),
            records_end: 0,
            large_values: Spool::new(dir.into()),
            slots: Spill::new(dir.into(), 4 * MIB),
            len: 0,
            queues: HashFile::new(dir.into(), 48 * MIB),
            links: Spill::new(dir.into(), MIB),
            links_len: 0,
            buffer: Vec::new(),
            rows: PhantomData,
        }
    }

    pub fn allocate(&mut self) -> RowId {
        self.len += 1;
        self.len
    }

    pub fn load(&mut self, id: RowId) -> Result<Row> {
        let [offset, length, ..] = self.slots.get::<4>(id.into())?;
        self.buffer.resize(length as usize, 0);
        self.records.read(offset, &mut self.buffer)?;
        Ok(self.large_values.in_use(|| postcard::from_bytes(&self.buffer))??)
    }

    pub fn save(&mut self, id: RowId, row: &Row) -> Result<()> {
        self.buffer.clear();
        self.buffer = self.large_values.in_use(|| postcard::to_extend(row, std::mem::take(&mut self.buffer)))??;
        let [mut offset, _, mut room, next] = self.slots.get(id.into())?;
        let length = self.buffer.len() as u64;
        if length > room {
            // A row that has grown once will be written again: leave it room.
            offset = self.records_end;
            room = if room == 0 { length } else { length + length / 4 };
            self.records_end += room;
        }
        self.records.write(offset, &self.buffer)?;
        Ok(self.slots.set(id.into(), [offset, length, room, next])?)
    }

    /// For keys that are about to be looked up.
    pub fn warm(&self, keys: &[u128]) {
        self.queues.warm(keys);
    }

    /// The first and the last row under a key.
    pub fn ends(&mut self, key: u128) -> Result<Option<(RowId, RowId)>> {
        let ends = self.queues.get(key)?;
        Ok((ends != 0).then_some(((ends >> 32) as RowId, ends as RowId)))
    }

    pub fn next(&mut self, id: RowId) -> Result<Option<RowId>> {
        Ok(Some(self.slots.get::<4>(id.into())?[3] as RowId).filter(|next| *next != 0))
    }

    fn set_next(&mut self, id: RowId, next: RowId) -> Result<()> {
        let [offset, length, room, _] = self.slots.get(id.into())?;
        Ok(self.slots.set(id.into(), [offset, length, room, next.into()])?)
    }

    /// Returns the row that was last before it.
    pub fn push(&mut self, key: u128, id: RowId) -> Result<Option<RowId>> {
        let ends = self.ends(key)?;
        if let Some((_, last)) = ends {
            self.set_next(last, id)?;
        }
        self.queues.set(key, u64::from(ends.map_or(id, |(first, _)| first)) << 32 | u64::from(id))?;
        Ok(ends.map(|(_, last)| last))
    }

    pub fn pop(&mut self, key: u128) -> Result<()> {
        let Some((first, last)) = self.ends(key)? else { return Ok(()) };
        let rest = self.next(first)?.map_or(0, |next| u64::from(next) << 32 | u64::from(last));
        self.set_next(first, 0)?;
        Ok(self.queues.set(key, rest)?)
    }

    /// Adds an event to the list that starts at `head`.
    pub fn link(&mut self, head: &mut u64, event: EventId) -> Result<()> {
        self.links_len += 1;
        Ok(self.links.set(self.links_len, [event, std::mem::replace(head, self.links_len)])?)
    }

    pub fn events(&mut self, mut link: u64, mut visit: impl FnMut(EventId)) -> Result<()> {
        while link != 0 {
            let [event, previous] = self.links.get(link)?;
            visit(event);
            link = previous;
        }
        Ok(())
    }
}
