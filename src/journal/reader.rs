//! Reads transactions and their rows from a fixed view of the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use fs_err::File;
use roaring::RoaringTreemap;

use super::damage::Quarantine;
use super::frame::{Frame, Kind, damaged};
use super::index::{Span, Window};
use super::segment::{Commits, Summary};
use super::{History, Horizon, Identity, Journal, large_blocks, rows};
use crate::error::Result;
use crate::model::{Catalog, EventId, Layout, Lsn, ObjectId, Oid, RowChange, Transaction, Xid, any_within, enclosing};

type Layouts = Arc<Vec<Arc<Layout>>>;

/// The end of the journal, as the writer last published it.
#[derive(Clone, Default)]
pub(super) struct Head {
    pub history: Arc<History>,
    pub quarantined: Arc<Vec<Quarantine>>,
    pub position: Lsn,
    pub end: EventId,
    /// The span that is still growing. It enters the index when it is full.
    growing: Option<Span>,
    newest: Option<Span>,
    extents: BTreeMap<u64, Extent>,
    /// Shared by the views that have one horizon.
    era: Arc<()>,
}

/// What a view knows of one segment.
#[derive(Clone)]
pub struct Extent {
    layouts: Layouts,
    pub bytes: u64,
    pub opened: DateTime<Utc>,
    pub is_empty: bool,
    /// One past its last event.
    pub end: EventId,
    pub(super) position: Lsn,
    /// How often this process has rewritten it, and the horizon at the last time.
    pub(super) generation: u64,
    pub(super) stripped: EventId,
}

impl Head {
    pub fn new(position: Lsn, end: EventId) -> Self {
        Self { position, end, ..Self::default() }
    }

    /// Returns a handle that lives as long as any view from before.
    pub fn move_to(&mut self, horizon: Horizon, dead: &BTreeSet<ObjectId>) -> Weak<()> {
        self.extents.retain(|number, _| *number >= horizon.segment);
        let history = Arc::make_mut(&mut self.history);
        history.move_to(horizon);
        history.forget(dead);
        Arc::downgrade(&std::mem::take(&mut self.era))
    }

    pub fn absorb(&mut self, summary: &Summary, growing: Option<&Span>) {
        self.position = summary.position;
        self.end = summary.end;
        self.growing = growing.cloned();
        self.newest = summary.spans.last().cloned().or(self.newest.take());
        let Summary { length: bytes, end, position, .. } = *summary;
        let layouts = summary.layouts.clone();
        let opened = summary.start.time;
        let is_empty = summary.spans.is_empty();
        let (generation, stripped) = Default::default();
        self.extents
            .insert(summary.number, Extent { layouts, bytes, opened, is_empty, end, position, generation, stripped });
    }

    pub fn rewritten(&mut self, summary: &Summary, generation: u64, stripped: EventId) {
        if let Some(extent) = self.extents.get_mut(&summary.number) {
            (extent.bytes, extent.generation, extent.stripped) = (summary.length, generation, stripped);
        }
    }
}

#[derive(Clone)]
pub struct View {
    journal: Arc<Journal>,
    head: Arc<Head>,
}

impl View {
    pub(super) fn new(journal: Arc<Journal>, head: Head) -> Self {
        Self { journal, head: Arc::new(head) }
    }

    /// The same events under another catalog, such as that of an earlier time, and with no undo known.
    pub fn with_catalog(&self, mut catalog: Catalog) -> Self {
        let mut history = History::new(self.identity());
        catalog.encoding = history.catalog.encoding;
        (history.catalog, history.gaps, history.horizon) =
            (catalog, self.history().gaps.clone(), self.horizon().clone());
        history.erasures = self.history().erasures.clone();
        Self::new(self.journal.clone(), Head { history: Arc::new(history), ..(*self.head).clone() })
    }

    /// The same without the gaps that begin at or after a position.
    pub fn with_gaps_before(&self, lsn: Lsn) -> Self {
        let mut history = self.history().clone();
        history.gaps.retain(|gap| gap.from_lsn < lsn);
        Self::new(self.journal.clone(), Head { history: Arc::new(history), ..(*self.head).clone() })
    }

    pub(super) fn journal(&self) -> &Arc<Journal> {
        &self.journal
    }

    /// By the segment's number. The last one is open.
    pub fn extents(&self) -> &BTreeMap<u64, Extent> {
        &self.head.extents
    }

    pub fn horizon(&self) -> &Horizon {
        &self.head.history.horizon
    }

    /// It holds all that committed from this position and this time on, gaps aside.
    pub fn start(&self) -> (Lsn, DateTime<Utc>) {
        (self.identity().start_lsn.max(self.horizon().lsn), self.identity().start_time.max(self.horizon().time))
    }

    pub fn identity(&self) -> &Identity {
        &self.journal.identity
    }

    pub fn version_columns(&self) -> &[crate::model::name::ColumnPattern] {
        self.journal.version_columns.get().map_or(&[], Vec::as_slice)
    }

    /// Where nameless files may go. A reader of a directory that is not its own must not write there.
    pub fn scratch(&self) -> std::path::PathBuf {
        if self.journal.is_owned { self.journal.segments.with_file_name("scratch") } else { std::env::temp_dir() }
    }

    /// Unlike the rest, they are as they are now.
    pub fn copies(&self) -> &super::CopyStore {
        &self.journal.copies
    }

    pub fn history(&self) -> &History {
        &self.head.history
    }

    pub fn catalog(&self) -> &Catalog {
        &self.head.history.catalog
    }

    /// It holds every transaction that committed before this position.
    pub fn position(&self) -> Lsn {
        self.head.position
    }

    /// One past its last event.
    pub fn end(&self) -> EventId {
        self.head.end
    }

    pub fn bytes(&self) -> u64 {
        self.head.extents.values().map(|extent| extent.bytes).sum()
    }

    pub fn last_commit_time(&self) -> Option<DateTime<Utc>> {
        DateTime::from_timestamp_micros(*self.head.newest.as_ref()?.micros.end())
    }

    /// Reads an id of 32 bits, as `xmin` and the server's log show them, as the most recent one that it can be.
    pub fn widen(&self, xid: Xid) -> Xid {
        match (u32::try_from(xid.0), &self.head.newest) {
            (Ok(short), Some(newest)) => newest.xids.end().widen(short),
            (Ok(short), None) if self.horizon().event > 0 => self.horizon().xid.widen(short),
            _ => xid,
        }
    }

    /// The id of the first event that committed at or after a position, or else the next to come.
    pub fn first_event_from(&self, lsn: Lsn) -> Result<EventId> {
        let first = self.entries(Window { lsns: lsn..=Lsn(u64::MAX), ..Window::default() })?.next().transpose()?;
        Ok(first.map_or(self.end(), |entry| entry.txn.events.start))
    }

    pub fn find(&self, xid: Xid) -> Result<Option<Entry>> {
        self.entries(Window { xids: xid..=xid, ..Window::default() })?.next().transpose()
    }

    /// The spans that may hold transactions of the window, oldest first. Asking for a discarded event is an error.
    pub fn spans(&self, window: &Window) -> Result<impl DoubleEndedIterator<Item = Result<Span>> + use<>> {
        let first = self.horizon().event;
        let view = self.clone();
        if (1..first).contains(&window.events.start) && !window.events.is_empty() {
            return Err(self.horizon().refusal("the journal no longer has the changes that are needed"));
        }
        Ok(self.stored_spans(window)?.filter_map(move |span| match span {
            Ok(span) if span.events.start < first => view.trimmed(&span).transpose(),
            span => Some(span),
        }))
    }

    /// The span that the horizon lies in, with the figures of only what is kept.
    fn trimmed(&self, span: &Span) -> Result<Option<Span>> {
        let kept = self.read(span, &Window::default())?;
        Ok(kept.first().map(|first| {
            let mut trimmed = Span::new(span.segment, span.bytes.start, &first.txn);
            kept.iter().for_each(|entry| trimmed.include(&entry.txn, span.bytes.end));
            trimmed
        }))
    }

    pub(super) fn stored_spans(
        &self,
        window: &Window,
    ) -> Result<impl DoubleEndedIterator<Item = Result<Span>> + use<>> {
        let window =
            Window { events: window.events.start.max(self.horizon().event)..window.events.end, ..window.clone() };
        let growing = self.head.growing.clone();
        let closed =
            self.journal.index.spans(&window, growing.as_ref().map_or(self.end(), |span| span.events.start))?;
        Ok(closed.chain(growing.map(Ok)).filter(move |span| span.as_ref().map_or(true, |span| window.may_admit(span))))
    }

    /// The transactions in the window, oldest first.
    pub fn entries(&self, window: Window) -> Result<impl DoubleEndedIterator<Item = Result<Entry>> + use<>> {
        self.entries_where(window, |_| true)
    }

    /// The same, from only the spans that are `wanted`.
    pub fn entries_where<F: Fn(&Span) -> bool>(
        &self,
        window: Window,
        wanted: F,
    ) -> Result<impl DoubleEndedIterator<Item = Result<Entry>> + use<F>> {
        let spans = self.spans(&window)?.filter(move |span| span.as_ref().map_or(true, &wanted));
        let view = self.clone();
        Ok(spans.flat_map(move |span| match span.and_then(|span| view.read(&span, &window)) {
            Ok(entries) => entries.into_iter().map(Ok).collect(),
            Err(error) => vec![Err(error)],
        }))
    }

    /// The transactions that hold some of these events.
    pub fn holders<'a>(&self, ids: &'a RoaringTreemap) -> Result<impl Iterator<Item = Result<Entry>> + use<'a>> {
        let window = Window { events: enclosing(ids), ..Window::default() };
        let entries = self.entries_where(window, |span| any_within(ids, &span.events))?;
        Ok(entries.filter(|entry| entry.as_ref().map_or(true, |entry| any_within(ids, &entry.txn.events))))
    }

    pub(super) fn quarantined(&self) -> &[Quarantine] {
        &self.head.quarantined
    }

    /// Where a span goes on after what is damaged of it.
    pub(super) fn sound_start(&self, span: &Span) -> u64 {
        let is_own = |own: &&Quarantine| (own.segment, own.bytes.start) == (span.segment, span.bytes.start);
        self.quarantined().iter().filter(is_own).map(|own| own.bytes.end).max().unwrap_or(span.bytes.start)
    }

    /// The transactions of one span that are in the window.
    pub fn read(&self, span: &Span, window: &Window) -> Result<Vec<Entry>> {
        let kept = self.horizon().event..span.events.end;
        let wanted = |entry: &Entry| kept.contains(&entry.txn.events.start) && window.admits(&entry.txn);
        let start = self.sound_start(span);
        if span.events.end < self.end() || start >= span.bytes.end {
            return Ok(self.parse(span.segment, start..span.bytes.end)?.into_iter().filter(wanted).collect());
        }
        let file = (span.segment, self.head.extents[&span.segment].generation);
        // If it has to be fetched, then not under the lock.
        self.journal.open_segment(file.0, file.1)?;
        let mut tail = self.journal.tail.lock().expect("a reader panicked");
        if (tail.file, tail.bytes.start) != (file, start) {
            *tail = Tail { file, bytes: start..start, entries: Vec::new() };
        }
        if tail.bytes.end < span.bytes.end {
            let added = self.parse(span.segment, tail.bytes.end..span.bytes.end)?;
            tail.entries.extend(added);
            tail.bytes.end = span.bytes.end;
        }
        Ok(tail.entries.iter().filter(|entry| wanted(entry)).cloned().collect())
    }

    fn parse(&self, segment: u64, bytes: Range<u64>) -> Result<Vec<Entry>> {
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        self.groups(segment, bytes.clone()).map_err(|error| self.journal.met(error, segment, bytes.start))
    }

    fn groups(&self, segment: u64, bytes: Range<u64>) -> Result<Vec<Entry>> {
        let file = self.journal.open_segment(segment, self.head.extents[&segment].generation)?;
        let mut entries = Vec::new();
        let mut group_start = bytes.start;
        let mut offset = bytes.start;
        let mut weight = 0;
        while offset < bytes.end {
            let frame = Frame::at(&file, offset)?;
            offset = frame.end();
            weight = if frame.offset == group_start { frame.plain } else { weight };
            if frame.kind == Kind::Commits {
                let commits: Commits = postcard::from_bytes(&frame.body(&file)?)?;
                let bytes = group_start..frame.offset;
                let layouts = self.head.extents[&segment].layouts.clone();
                let journal = Arc::downgrade(&self.journal);
                let file = file.clone();
                let group =
                    Arc::new(Group { journal, segment, file, bytes, layouts, weight, first_block: OnceLock::new() });
                let entry = |(txn, offset)| Entry { txn: Arc::new(txn), group: group.clone(), offset };
                entries.extend(commits.transactions.into_iter().map(entry));
                group_start = offset;
            }
        }
        Ok(entries)
    }
}

/// The newest span, as far as it has been parsed. An undo reads it again and again while it holds locks.
#[derive(Default)]
pub(super) struct Tail {
    /// Its segment, and the generation of that.
    file: (u64, u64),
    bytes: Range<u64>,
    entries: Vec<Entry>,
}

struct Group {
    /// Weak, as the journal keeps the newest groups.
    journal: Weak<Journal>,
    segment: u64,
    file: Arc<File>,
    bytes: Range<u64>,
    layouts: Layouts,
    /// With the offset of the next block. Shared by all the small transactions of the group.
    first_block: OnceLock<(Bytes, u64)>,
    /// The size of that block in memory.
    weight: u64,
}

impl Group {
    fn block(&self, offset: u64) -> Result<(Bytes, u64)> {
        let read = || {
            let block = Frame::at(&self.file, offset)
                .and_then(|frame| Ok((large_blocks::read(frame.plain, || frame.body(&self.file))?, frame.end())));
            block.map_err(|error| match self.journal.upgrade() {
                Some(journal) => journal.met(error, self.segment, offset),
                None => error,
            })
        };
        match self.first_block.get() {
            _ if !self.bytes.contains(&offset) => Err(damaged(offset)),
            _ if offset != self.bytes.start || self.weight > large_blocks::LARGE => read(),
            Some(block) => Ok(block.clone()),
            None => read().map(|block| self.first_block.get_or_init(|| block).clone()),
        }
    }
}

/// A transaction, and the means to read its rows.
#[derive(Clone)]
pub struct Entry {
    pub txn: Arc<Transaction>,
    group: Arc<Group>,
    offset: u64,
}

pub enum Event {
    Row(RowChange),
    /// The next of the transaction's notes.
    Note,
}

impl Entry {
    /// The memory that keeping it takes beyond what keeping `previous` does, once its rows have been read.
    pub fn weight_after(&self, previous: Option<&Self>) -> u64 {
        if previous.is_some_and(|previous| Arc::ptr_eq(&previous.group, &self.group)) { 0 } else { self.group.weight }
    }

    /// Its events in order, one block in memory at a time.
    pub fn events(&self) -> impl Iterator<Item = Result<(EventId, Event)>> {
        self.events_of(|_| true)
    }

    /// The same without the rows of tables that are not `wanted`.
    pub fn events_of(&self, wanted: impl Fn(Oid) -> bool) -> impl Iterator<Item = Result<(EventId, Event)>> {
        let mut notes = self.txn.notes.iter().peekable();
        let mut block = Bytes::new();
        let mut next_block = self.group.bytes.start;
        let mut skip = self.offset as usize;
        let mut next = move |id| {
            if notes.next_if(|(noted, _)| *noted == id).is_some() {
                return Ok(Some((id, Event::Note)));
            }
            if block.is_empty() {
                // Or two would be in memory at once.
                block = Bytes::new();
                (block, next_block) = self.group.block(next_block)?;
                block = block.slice(std::mem::take(&mut skip).min(block.len())..);
            }
            let (layouts, unreadable) = (&self.group.layouts, || damaged(self.group.bytes.start));
            if rows::skip(&mut block, layouts, &wanted).ok_or_else(unreadable)? {
                return Ok(None);
            }
            Ok(Some((id, Event::Row(rows::decode(&mut block, layouts).ok_or_else(unreadable)?))))
        };
        self.txn.events.clone().filter_map(move |id| next(id).transpose())
    }
}
