//! Versions of rows in a file that only grows.

use std::path::{Path, PathBuf};

use fs_err::File;
use fs_err::os::unix::fs::FileExt;

use crate::error::Result;
use crate::model::EventId;
use crate::rescue::place::Place;

const HEADER: usize = 48;
const BUFFER: usize = 1 << 16;

/// The event that damaged a row, with a bit for each column that it changed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Damage {
    pub event: EventId,
    pub columns: u64,
}

#[derive(Clone, Default)]
pub struct Row {
    pub place: Place,
    /// Its `xmin`.
    pub writer: u32,
    /// Which of its mirror's definitions `line` has.
    pub layout: u32,
    pub damage: Option<Damage>,
    /// For a new version, where the mirror has the one that it follows.
    pub origin: Option<u64>,
    /// The WAL shows how it came from that one, and whether in one write.
    pub is_traced: bool,
    pub was_written_once: bool,
    /// As COPY writes it.
    pub line: Vec<u8>,
}

impl Row {
    /// One of its values, still escaped.
    pub fn field(&self, at: usize) -> Option<&[u8]> {
        self.line.split(|byte| *byte == b'\t').nth(at)
    }
}

pub struct RowFile {
    dir: PathBuf,
    /// There is none while all fits into `tail`.
    file: Option<File>,
    written: u64,
    tail: Vec<u8>,
    /// The bytes that were read last, and where they start.
    window: (u64, Vec<u8>),
}

impl RowFile {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.to_owned(), file: None, written: 0, tail: Vec::new(), window: (0, Vec::new()) }
    }

    pub fn end(&self) -> u64 {
        self.written + self.tail.len() as u64
    }

    /// Returns where it lies.
    pub fn push(&mut self, row: &Row) -> Result<u64> {
        let at = self.end();
        let (event, columns) = row.damage.map_or((0, 0), |damage| (damage.event + 1, damage.columns));
        let origin = row.origin.map_or(0, |origin| origin + 1) << 2
            | u64::from(row.is_traced) << 1
            | u64::from(row.was_written_once);
        let writer = u64::from(row.writer) << 32 | u64::from(row.layout);
        let header = [row.place.0, writer, event, columns, origin, row.line.len() as u64];
        self.tail.extend(header.map(u64::to_le_bytes).as_flattened());
        self.tail.extend(&row.line);
        if self.tail.len() >= BUFFER {
            let file = match &self.file {
                Some(file) => file,
                None => self.file.insert(crate::files::nameless_in(&self.dir)?),
            };
            file.write_all_at(&self.tail, self.written)?;
            self.written = self.end();
            self.tail.clear();
            self.tail.shrink_to(2 * BUFFER);
        }
        Ok(at)
    }

    fn bytes(&mut self, at: u64, length: usize) -> Result<&[u8]> {
        let Some(file) = self.file.as_ref().filter(|_| at < self.written) else {
            return Ok(&self.tail[(at - self.written) as usize..][..length]);
        };
        let (start, bytes) = &mut self.window;
        let end = *start + bytes.len() as u64;
        if at < *start || at + length as u64 > end {
            let is_sequential = (*start..end + BUFFER as u64).contains(&at);
            let wanted = length.max(if is_sequential { BUFFER } else { 512 });
            *bytes = vec![0; wanted.min((self.written - at) as usize)];
            *start = at;
            file.read_exact_at(bytes, at)?;
        }
        Ok(&bytes[(at - *start) as usize..][..length])
    }

    /// Returns where the next one lies.
    pub fn read(&mut self, at: u64, row: &mut Row) -> Result<u64> {
        let (header, _) = self.bytes(at, HEADER)?.as_chunks();
        let [place, writer, event, columns, origin, length] = std::array::from_fn(|n| u64::from_le_bytes(header[n]));
        (row.place, row.writer, row.layout) = (Place(place), (writer >> 32) as u32, writer as u32);
        row.damage = event.checked_sub(1).map(|event| Damage { event, columns });
        (row.origin, row.is_traced, row.was_written_once) =
            ((origin >> 2).checked_sub(1), origin & 2 != 0, origin & 1 != 0);
        row.line.clear();
        row.line.extend(self.bytes(at + HEADER as u64, length as usize)?);
        Ok(at + HEADER as u64 + length)
    }

    pub fn get(&mut self, at: u64) -> Result<Row> {
        let mut row = Row::default();
        self.read(at, &mut row).map(|_| row)
    }

    pub fn each(&mut self, mut visit: impl FnMut(u64, &mut Row) -> Result<()>) -> Result<()> {
        let (mut at, mut row) = (0, Row::default());
        while at < self.end() {
            let next = self.read(at, &mut row)?;
            visit(at, &mut row)?;
            at = next;
        }
        Ok(())
    }
}
