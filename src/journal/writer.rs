//! Appends to the journal.
//!
//! Small transactions gather in memory and are written as one group. A large one is written as it arrives, alone
//! in its group, and becomes visible at its commit. A transaction never spans segments.

use std::sync::atomic::Ordering::Relaxed;
use std::{mem, sync::Arc};

use chrono::{DateTime, Utc};
use fs_err::os::unix::fs::{FileExt, OpenOptionsExt};
use fs_err::{File, OpenOptions};
use rustc_hash::FxHashMap;

use super::frame::{self, Kind};
use super::keys::{KeyList, KeyPlaces};
use super::segment::{Commits, Start, Summary};
use super::{Journal, Tip, rows};
use crate::error::{Code, Error, Result};
use crate::model::{
    Author, Changed, Counts, EventId, Gap, Layout, Lsn, Mark, Note, Oid, Op, Rope, RowChange, Transaction, Xid,
};

pub const SEGMENT_BYTES: u64 = 64 << 20;
/// Left free for the index, which does not survive a failed write, and for the records of jobs.
pub(super) const RESERVE: u64 = 32 << 20;
pub(super) const BLOCK_BYTES: usize = 1 << 20;
pub(super) const ZEROS_AHEAD: usize = 256 << 10;
const GROUP_TRANSACTIONS: usize = 2048;

/// Proof that everything before a position is on disk. Only a [`Writer`] makes one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Synced(Lsn);

impl Synced {
    pub fn position(self) -> Lsn {
        self.0
    }
}

struct Open {
    transaction: Transaction,
    counts: FxHashMap<Oid, Counts>,
    rows: Rope,
    keys: KeyList,
    /// Some of its rows are in the file already.
    spilled: bool,
}

pub struct Writer {
    journal: Arc<Journal>,
    file: File,
    summary: Summary,
    /// Past `summary.length` while a large transaction is being written.
    offset: u64,
    /// For many small syncs, which are quicker where the file does not grow. The zeros reach as far as `zeroed`.
    pub writes_zeros_ahead: bool,
    zeroed: u64,
    layouts: FxHashMap<Arc<Layout>, usize>,
    recent: Option<(Arc<Layout>, usize)>,
    group: Commits,
    group_rows: Vec<u8>,
    next_event: EventId,
    /// Of the growing span, from this event on.
    keys: (EventId, KeyList),
    key_places: KeyPlaces,
    open: Option<Open>,
    last_commit: Option<DateTime<Utc>>,
}

fn open_segment(journal: &Journal, summary: &mut Summary) -> Result<File> {
    let path = journal.segment_path(summary.number);
    let file = OpenOptions::new().create(true).truncate(false).write(true).mode(0o600).open(path)?;
    if summary.length == 0 {
        let opening = summary.opening()?;
        file.write_all_at(&opening, 0)?;
        summary.length = opening.len() as u64;
    }
    file.set_len(summary.length)?;
    // What a killed process wrote may still be only in the page cache.
    file.sync_all()?;
    File::open(&journal.segments)?.sync_all()?;
    journal.storage.reach(tip(summary));
    Ok(file)
}

fn tip(summary: &Summary) -> Tip {
    Tip { segment: summary.number, bytes: summary.length, position: summary.position }
}

impl Writer {
    pub(super) fn resume(journal: Arc<Journal>, mut summary: Summary) -> Result<Self> {
        let file = open_segment(&journal, &mut summary)?;
        let (layouts, recent, group, group_rows, open) = Default::default();
        let mut writer = Self {
            last_commit: None,
            journal,
            file,
            summary,
            offset: 0,
            writes_zeros_ahead: false,
            zeroed: 0,
            layouts,
            recent,
            group,
            group_rows,
            next_event: 0,
            keys: Default::default(),
            key_places: Default::default(),
            open,
        };
        writer.discard_unsynced()?;
        Ok(writer)
    }

    /// Forgets all that was not synced, as a crash would. The slot will send it again.
    pub fn discard_unsynced(&mut self) -> Result<Synced> {
        self.file.set_len(self.summary.length)?;
        (self.offset, self.zeroed) = (self.summary.length, 0);
        self.layouts = self.summary.layouts.iter().cloned().zip(0..).collect();
        self.group = Commits { position: self.summary.position, ..Commits::default() };
        self.group_rows.clear();
        self.recent = None;
        self.open = None;
        self.next_event = self.summary.end;
        (self.keys, self.key_places) = ((self.summary.end, KeyList::default()), KeyPlaces::default());
        Ok(Synced(self.summary.position))
    }

    pub fn begin(&mut self, xid: Xid, lsn: Lsn, time: DateTime<Utc>) -> Result<()> {
        self.seal_if_due()?;
        let events = self.next_event..self.next_event;
        let (origin, counts, changed, author, notes) = Default::default();
        let transaction = Transaction { xid, lsn, time, origin, events, counts, changed, author, notes };
        let (counts, rows, keys) = Default::default();
        self.open = Some(Open { transaction, counts, rows, keys, spilled: false });
        Ok(())
    }

    pub fn synced(&self) -> Synced {
        Synced(self.summary.position)
    }

    /// Where the transaction that is being written commits.
    pub fn open_commit(&self) -> Option<Lsn> {
        self.open.as_ref().map(|open| open.transaction.lsn)
    }

    pub fn in_transaction(&self) -> bool {
        self.open.is_some()
    }

    fn current(&mut self) -> &mut Open {
        self.open.as_mut().expect("the caller began a transaction")
    }

    /// The server gives a replicated transaction the time of its commit at the origin. Here it was no earlier than the one before.
    pub fn commits_after_the_last(&mut self) {
        let last = self.last_commit.or_else(|| self.journal.view().last_commit_time());
        let time = &mut self.current().transaction.time;
        *time = last.unwrap_or(*time).max(*time);
    }

    pub fn origin(&mut self, name: String) {
        self.current().transaction.origin = Some(name);
    }

    /// A second one adds only its role.
    pub fn author(&mut self, author: Author) {
        match &mut self.current().transaction.author {
            Some(first) => {
                let roles = &mut Arc::make_mut(first).acting_as;
                roles.extend(author.acting_as.into_iter().find(|role| !roles.contains(role)));
            }
            none => *none = Some(Arc::new(author)),
        }
    }

    pub fn changed(&mut self, changed: Vec<Changed>) {
        self.current().transaction.changed = changed;
    }

    /// A mark names events by their ids. After a disk was lost, the slot has sent again what the archive lacked, and that
    /// need not have got the same ones. Such a mark is no longer this journal's, and makes a gap.
    pub fn check_mark(&mut self, mark: &mut Mark) -> Result<()> {
        let Some((lsn, end)) = mark.as_of.filter(|_| mark.journal == self.journal.identity.id) else { return Ok(()) };
        self.sync()?;
        let view = self.journal.view();
        // History that is discarded or out of reach is older than any such loss.
        if lsn <= view.horizon().lsn || view.first_event_from(lsn).ok().is_none_or(|first| first == end) {
            return Ok(());
        }
        mark.journal.clear();
        let Transaction { lsn, time: until, .. } = self.current().transaction;
        let reason = format!("the undo of plan {} names changes as a lost data directory had them", mark.plan);
        tracing::error!("gap at LSN {lsn}: {reason}");
        self.gap(Gap { from_lsn: lsn, to_lsn: lsn, until, reason });
        Ok(())
    }

    pub fn note(&mut self, note: Note) {
        let transaction = &mut self.current().transaction;
        transaction.notes.push((transaction.events.end, note));
        transaction.events.end += 1;
    }

    pub fn row(&mut self, row: &RowChange) -> Result<()> {
        let layout = self.layout_number(&row.layout);
        let key = || self.journal.view().catalog().now(row.layout.table).map(|def| def.key_names()).unwrap_or_default();
        let open = self.open.as_mut().expect("the caller began a transaction");
        open.keys.add(row, self.key_places.of(&row.layout, key));
        rows::encode(row, layout, &mut open.rows);
        open.counts.entry(row.layout.table).or_default().add(Op::of(&row.before, &row.after), 1);
        open.transaction.events.end += 1;
        if open.rows.bytes.len() >= BLOCK_BYTES || open.rows.has_large() {
            self.sync()?;
            let open = self.current();
            open.spilled = true;
            let rows = mem::take(&mut open.rows);
            if rows.has_large() {
                self.require_room_for(rows.len() as u64)?;
                self.offset = frame::write(Kind::Rows, rows, &self.file, self.offset)?;
            } else {
                let mut block = Vec::new();
                frame::encode(Kind::Rows, &rows.bytes, &mut block)?;
                self.append(&block)?;
            }
        }
        Ok(())
    }

    fn layout_number(&mut self, layout: &Arc<Layout>) -> usize {
        if let Some((_, number)) = self.recent.as_ref().filter(|(recent, _)| Arc::ptr_eq(recent, layout)) {
            return *number;
        }
        let next = self.layouts.len();
        let number = *self.layouts.entry(layout.clone()).or_insert_with(|| {
            self.group.layouts.push(layout.clone());
            next
        });
        self.recent = Some((layout.clone(), number));
        number
    }

    pub fn commit(&mut self, end: Lsn) -> Result<()> {
        let Open { mut transaction, counts, rows, keys, spilled } =
            self.open.take().expect("the caller began a transaction");
        self.reach(end);
        self.last_commit = Some(transaction.time);
        if !transaction.events.is_empty() {
            self.next_event = transaction.events.end;
            transaction.counts = counts.into_iter().collect();
            transaction.counts.sort_unstable_by_key(|(table, _)| *table);
            self.group.transactions.push((transaction, self.group_rows.len() as u64));
            self.group_rows.extend(rows.bytes);
            self.keys.1.absorb(keys);
        }
        if spilled || self.group_rows.len() >= BLOCK_BYTES || self.group.transactions.len() >= GROUP_TRANSACTIONS {
            self.sync()?;
        }
        Ok(())
    }

    /// Records that nothing more committed before `position`. It must be on disk before it is acknowledged, since
    /// a slot found ahead of the journal is taken for a gap.
    pub fn reach(&mut self, position: Lsn) {
        self.group.position = self.group.position.max(position);
    }

    pub fn gap(&mut self, gap: Gap) {
        self.reach(gap.to_lsn);
        self.group.gaps.push(gap);
    }

    /// Makes every committed transaction durable and visible.
    pub fn sync(&mut self) -> Result<Synced> {
        let idle = self.group.position == self.summary.position && self.group.gaps.is_empty();
        if idle || self.open.as_ref().is_some_and(|open| open.spilled) {
            return Ok(Synced(self.summary.position));
        }
        let mut blocks = Vec::new();
        if !self.group_rows.is_empty() {
            frame::encode(Kind::Rows, &mem::take(&mut self.group_rows), &mut blocks)?;
        }
        frame::encode(Kind::Commits, &postcard::to_stdvec(&self.group)?, &mut blocks)?;
        let (end, position) = (self.offset + blocks.len() as u64, self.group.position);
        let empty = || Commits { position, ..Commits::default() };
        if self.summary.is_filled_by(&self.group, end) {
            let (first, keys) = mem::replace(&mut self.keys, (self.next_event, KeyList::default()));
            keys.encode(first..self.next_event, &mut blocks)?;
            frame::encode(Kind::Commits, &postcard::to_stdvec(&empty())?, &mut blocks)?;
        }
        self.append(&blocks)?;
        self.file.sync_data()?;

        let summary = &mut self.summary;
        let spans = summary.spans.len();
        let noted = summary.noted.len();
        let gaps = summary.gaps.len();
        summary.absorb(mem::replace(&mut self.group, empty()), end);
        summary.absorb(empty(), self.offset);
        self.journal.storage.reach(tip(summary));
        let mut head = self.journal.head.write().expect("a reader panicked");
        if summary.noted.len() > noted || summary.gaps.len() > gaps {
            Arc::make_mut(&mut head.history).absorb(&summary.noted[noted..], &summary.gaps[gaps..]);
            self.key_places = KeyPlaces::default();
        }
        head.absorb(summary, summary.spans.last());
        if spans > 0 && summary.spans.len() > spans {
            // Carrying on without it would hide these transactions from every reader.
            self.journal.index.insert(&summary.spans[spans - 1]).expect("the index cannot be written");
        }
        Ok(Synced(summary.position))
    }

    pub fn require_room(&self) -> Result<()> {
        self.require_room_for(0)
    }

    fn require_room_for(&self, bytes: u64) -> Result<()> {
        match super::DataDir::at(&self.journal.segments).free_bytes() {
            Some(free) if free < RESERVE + bytes => {
                Err(Error::failed(Code::DiskFull, "the data directory's disk is full")
                    .detail(format!(
                        "under {} MiB are free, so capture waits, and the slot keeps WAL on the source",
                        (RESERVE + bytes) >> 20
                    ))
                    .hint("make room, for example with `walback purge`; capture then goes on by itself"))
            }
            _ => Ok(()),
        }
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.require_room()?;
        self.file.write_all_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        if self.writes_zeros_ahead && self.offset >= self.zeroed && bytes.len() < ZEROS_AHEAD / 16 {
            // By pages: the kernel may cache one write as one large page, and then handles all of that at each sync.
            for start in (self.offset..).step_by(4096).take(ZEROS_AHEAD / 4096) {
                self.file.write_all_at(&[0; 4096], start)?;
            }
            self.zeroed = self.offset + ZEROS_AHEAD as u64;
        }
        Ok(())
    }

    /// It may use the reserve, since only a sealed segment can be deleted to make room.
    pub fn seal_if_due(&mut self) -> Result<()> {
        let Journal { segment_bytes, seal_below, .. } = &*self.journal;
        let is_due =
            self.summary.length >= segment_bytes.load(Relaxed) || self.summary.number < seal_below.load(Relaxed);
        if !is_due || self.in_transaction() {
            return Ok(());
        }
        self.sync()?;
        self.file.set_len(self.offset)?;
        self.file.write_all_at(&self.summary.closing()?, self.offset)?;
        self.file.sync_data()?;
        let start = Start { first: self.summary.end, position: self.summary.position, time: Utc::now() };
        let mut next = Summary::new(self.summary.number + 1, start);
        self.file = open_segment(&self.journal, &mut next)?;
        if let Some(span) = self.summary.spans.last() {
            self.journal.index.insert(span).expect("the index cannot be written");
        }
        self.summary = next;
        self.journal.head.write().expect("a reader panicked").absorb(&self.summary, None);
        self.discard_unsynced().map(drop)
    }
}
