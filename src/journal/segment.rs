//! Segment files, and what is found in one after a crash.
//!
//! A segment is a magic string, a Start block, groups, and once sealed a Summary block and that block's offset.
//! A group is any number of Rows blocks and the Commits block that makes them visible. After a full span comes a group of
//! Keys blocks, whose Commits block has no transaction.
//!
//! | The file ends | Then |
//! |---|---|
//! | with a sound summary | it is sealed, and only the summary is read |
//! | with a whole group | its Commits blocks are read, and appending goes on |
//! | inside a group, in zeros, or after a damaged block | the rest is dropped; the slot sends it again, or capture finds a gap |
//! | before its Start block is whole | it holds nothing |

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use serde::{Deserialize, Serialize};

use super::frame::{self, Frame, Kind, sound};
use super::index::Span;
use super::storage::Storage;
use crate::error::Result;
use crate::model::{EventId, Gap, Layout, Lsn, Note, Transaction};

/// The last byte is the format's version.
pub const MAGIC: &[u8; 8] = b"walback\x01";

/// About this much of a segment goes under one index entry.
const SPAN_BYTES: u64 = 256 * 1024;
const SPAN_TRANSACTIONS: u64 = 2048;
const SPAN_EVENTS: u64 = 32_768;

fn is_full(bytes: u64, transactions: u64, events: u64) -> bool {
    bytes >= SPAN_BYTES || transactions >= SPAN_TRANSACTIONS || events >= SPAN_EVENTS
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Start {
    pub first: EventId,
    pub position: Lsn,
    pub time: DateTime<Utc>,
}

/// The body of a Commits block.
#[derive(Default, Serialize, Deserialize)]
pub struct Commits {
    /// Layouts that the segment has not used before.
    pub layouts: Vec<Arc<Layout>>,
    /// Each with the offset of its rows in the group's first Rows block.
    pub transactions: Vec<(Transaction, u64)>,
    pub gaps: Vec<Gap>,
    /// Every transaction that committed before this position is now in the journal.
    pub position: Lsn,
}

/// All that opening the journal needs to know of a segment.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub number: u64,
    pub start: Start,
    pub spans: Vec<Span>,
    pub layouts: Arc<Vec<Arc<Layout>>>,
    /// The transactions with a schema change or an undo mark.
    pub noted: Vec<Transaction>,
    pub gaps: Vec<Gap>,
    pub position: Lsn,
    pub end: EventId,
    /// Bytes up to the end of the last whole group; 0 before the file exists.
    pub length: u64,
}

impl Summary {
    pub fn new(number: u64, start: Start) -> Self {
        let position = start.position;
        let end = start.first;
        let (spans, layouts, noted, gaps) = Default::default();
        Self { number, start, spans, layouts, noted, gaps, position, end, length: 0 }
    }

    fn growing(&self) -> Option<&Span> {
        let length = |range: &Range<u64>| range.end.saturating_sub(range.start);
        self.spans.last().filter(|span| !is_full(length(&span.bytes), span.transactions, length(&span.events)))
    }

    /// Whether a group that ends at byte `end` would be the last of its span.
    pub fn is_filled_by(&self, commits: &Commits, end: u64) -> bool {
        let Some(((first, _), (last, _))) = commits.transactions.first().zip(commits.transactions.last()) else {
            return false;
        };
        let grown = self.growing().map(|span| (span.bytes.start, span.transactions, span.events.start));
        let (start, earlier, event) = grown.unwrap_or((self.length, 0, first.events.start));
        is_full(end - start, earlier + commits.transactions.len() as u64, last.events.end - event)
    }

    /// Takes in the group that ends at byte `end`.
    pub fn absorb(&mut self, commits: Commits, end: u64) {
        if !commits.layouts.is_empty() {
            Arc::make_mut(&mut self.layouts).extend(commits.layouts);
        }
        if let Some((first, _)) = commits.transactions.first()
            && self.growing().is_none()
        {
            self.spans.push(Span::new(self.number, self.length, first));
        }
        for (transaction, _) in commits.transactions {
            self.end = transaction.events.end;
            self.spans.last_mut().expect("just made").include(&transaction, end);
            if transaction.notes.iter().any(|(_, note)| matches!(note, Note::Schema(_) | Note::Undo(_))) {
                self.noted.push(transaction);
            }
        }
        self.gaps.extend(commits.gaps);
        self.position = commits.position;
        self.length = end;
    }

    pub fn opening(&self) -> Result<Vec<u8>> {
        let mut out = MAGIC.to_vec();
        frame::encode(Kind::Start, &postcard::to_stdvec(&self.start)?, &mut out)?;
        Ok(out)
    }

    pub fn closing(&self) -> Result<Vec<u8>> {
        let mut out = Vec::new();
        frame::encode(Kind::Summary, &postcard::to_stdvec(self)?, &mut out)?;
        out.extend(self.length.to_le_bytes());
        Ok(out)
    }
}

pub fn path(dir: &Path, number: u64) -> PathBuf {
    dir.join(format!("{number:010}.seg"))
}

pub fn numbers(storage: &dyn Storage, dir: &Path) -> Result<Vec<u64>> {
    // A folder that cannot be read is no empty journal.
    fs_err::read_dir(dir)?;
    let number = |path: &PathBuf| path.file_name()?.to_str()?.strip_suffix(".seg")?.parse::<u64>().ok();
    let mut numbers: Vec<u64> = storage.list(dir)?.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// The block that a sealed segment ends with.
fn closing_frame(file: &File) -> Result<Option<Frame>> {
    let length = file.metadata()?.len();
    let mut pointer = [0; 8];
    if length > 16 {
        file.read_exact_at(&mut pointer, length - 8)?;
    }
    Ok(sound(Frame::at(file, u64::from_le_bytes(pointer).min(length)))?.filter(|frame| frame.kind == Kind::Summary))
}

/// A sealed segment without all that comes before its summary.
pub fn head(file: &File) -> Result<Option<Vec<u8>>> {
    let Some(frame) = closing_frame(file)? else { return Ok(None) };
    let Some(()) = sound(frame.check(file))? else { return Ok(None) };
    let mut head = vec![0; (frame.end() - frame.offset) as usize];
    file.read_exact_at(&mut head, frame.offset)?;
    Ok(Some([&head[..], &0_u64.to_le_bytes()].concat()))
}

/// The segment's summary, and whether it is sealed.
pub fn load(file: &File, number: u64) -> Result<Option<(Summary, bool)>> {
    if let Some(frame) = closing_frame(file)?
        && let Some(body) = sound(frame.body(file))?
    {
        return Ok(Some((postcard::from_bytes(&body)?, true)));
    }

    let Some(first) = sound(Frame::at(file, MAGIC.len() as u64))? else { return Ok(None) };
    let Some(start) = sound(first.body(file))? else { return Ok(None) };
    let mut summary = Summary::new(number, postcard::from_bytes(&start)?);
    summary.length = first.end();
    let mut offset = first.end();
    while let Some(frame) = sound(Frame::at(file, offset))? {
        offset = frame.end();
        match frame.kind {
            Kind::Rows | Kind::Keys if sound(frame.check(file))?.is_some() => {}
            Kind::Commits => match sound(frame.body(file))? {
                Some(body) => summary.absorb(postcard::from_bytes(&body)?, offset),
                None => break,
            },
            _ => break,
        }
    }
    Ok(Some((summary, false)))
}
