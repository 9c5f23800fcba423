//! Puts a sealed segment in its own place, with less in it or under another key.
//!
//! Always: events keep their ids. The new file has its name only once it is whole and on disk. A view from before then
//! fails on that segment as stale; it never reads the new file at the old places.
//!
//! Whatever else is asked, the rows of discarded transactions go, and so does what is damaged, whose gap stays.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use rustc_hash::FxHashMap;

use super::frame::{self, Frame, Kind, damaged};
use super::keys::{self, KeyList, KeyPlaces};
use super::segment::{Commits, Summary};
use super::writer::{BLOCK_BYTES, RESERVE};
use super::{DataDir, Identity, Journal, Span, View, damage, discard, horizon, rows};
use crate::error::{self, Code, Error, Result};
use crate::files;
use crate::model::{Catalog, Counts, EventId, Layout, Lsn, Note, Oid, Op, Rope, RowChange, Transaction};

/// How long to wait for capture to come to the end of a transaction.
const SEAL_WAIT: Duration = Duration::from_secs(30);

pub trait Editor {
    /// False if it would change nothing there.
    fn may_change(&self, span: &Span) -> bool;

    fn may_change_rows(&self, txn: &Transaction) -> bool;

    /// Whether what is damaged must go, since it cannot be edited.
    fn drops_damage(&self) -> bool {
        true
    }

    /// It may change the values. With false, a [`Note::Erased`] takes the row's place.
    fn row(&mut self, id: EventId, txn: &Transaction, row: &mut RowChange) -> bool;

    /// For all else that a transaction has, after its rows.
    fn transaction(&mut self, txn: &mut Transaction);
}

/// For a rewrite that is to do only what every one does.
pub struct AsItIs;

impl Editor for AsItIs {
    fn may_change(&self, _: &Span) -> bool {
        false
    }

    fn may_change_rows(&self, _: &Transaction) -> bool {
        false
    }

    fn drops_damage(&self) -> bool {
        false
    }

    fn row(&mut self, _: EventId, _: &Transaction, _: &mut RowChange) -> bool {
        true
    }

    fn transaction(&mut self, _: &mut Transaction) {}
}

struct Rewrite<'a> {
    old: &'a File,
    new: &'a File,
    offset: u64,
    layouts: &'a [Arc<Layout>],
    /// The first event that is not discarded.
    kept: EventId,
    editor: &'a mut dyn Editor,
    catalog: &'a Catalog,
    /// While the keys of a span are being listed anew.
    keys: Option<(KeyList, KeyPlaces)>,
    /// Of the last group.
    position: Lsn,
}

impl Rewrite<'_> {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.new.write_all_at(bytes, self.offset)?;
        self.offset += bytes.len() as u64;
        Ok(())
    }

    fn commits(&mut self, commits: &Commits) -> Result<()> {
        let mut block = Vec::new();
        frame::encode(Kind::Commits, &postcard::to_stdvec(commits)?, &mut block).and_then(|()| self.append(&block))
    }

    fn flush(&mut self, rows: &mut Rope) -> Result<()> {
        if rows.len() > 0 {
            self.offset = frame::write(Kind::Rows, std::mem::take(rows), self.new, self.offset)?;
        }
        Ok(())
    }

    fn rows(&mut self, frames: &[Frame], transactions: &mut [(Transaction, u64)]) -> Result<()> {
        let numbers: FxHashMap<*const Layout, usize> = self.layouts.iter().map(Arc::as_ptr).zip(0..).collect();
        // Only a transaction that is alone in its group may have several blocks.
        let is_alone = transactions.len() == 1;
        let first = frames.first().map(|frame| frame.body(self.old)).transpose()?.unwrap_or_default();
        let mut out = Rope::default();
        for (txn, offset) in transactions {
            let mut block = first.slice(first.len().min(*offset as usize)..);
            if txn.events.start < self.kept {
                // Were the horizon lost, this would read as damage, and not as another's rows.
                *offset = u64::MAX;
                continue;
            }
            *offset = out.len() as u64;
            let (mut later, mut erased) = (frames.iter().skip(1), Vec::new());
            let mut notes = txn.notes.iter().peekable();
            for id in txn.events.clone().filter(|id| notes.next_if(|(noted, _)| noted == id).is_none()) {
                if block.is_empty() {
                    block = later.next().map_or(Ok(Bytes::new()), |frame| frame.body(self.old))?;
                }
                let unreadable = || damaged(frames.first().map_or(0, |frame| frame.offset));
                let mut row = rows::decode(&mut block, self.layouts).ok_or_else(unreadable)?;
                if self.editor.row(id, txn, &mut row) {
                    if let Some((keys, places)) = &mut self.keys {
                        let key = || self.catalog.def_at(row.layout.table, id).map(|def| def.key_names());
                        keys.add(&row, places.of(&row.layout, || key().unwrap_or_default()));
                    }
                    rows::encode(&row, numbers[&Arc::as_ptr(&row.layout)], &mut out);
                } else {
                    erased.push((id, row.layout.table, Op::of(&row.before, &row.after)));
                }
                if is_alone && out.len() >= BLOCK_BYTES {
                    self.flush(&mut out)?;
                }
            }
            note_erased(txn, erased);
        }
        self.flush(&mut out)
    }

    /// Returns the transactions in these bytes as they now are.
    fn groups(&mut self, bytes: Range<u64>, is_edited: bool) -> Result<Vec<Transaction>> {
        let (mut all, mut frames, mut offset) = (Vec::new(), Vec::new(), bytes.start);
        while offset < bytes.end {
            let frame = Frame::at(self.old, offset)?;
            offset = frame.end();
            if frame.kind == Kind::Rows {
                frames.push(frame);
                continue;
            }
            let Commits { mut transactions, position, .. } = postcard::from_bytes(&frame.body(self.old)?)?;
            let changes =
                |txn: &Transaction| txn.events.start < self.kept || is_edited && self.editor.may_change_rows(txn);
            if self.keys.is_some() || transactions.iter().any(|(txn, _)| changes(txn)) {
                self.rows(&frames, &mut transactions)?;
            } else {
                for frame in &frames {
                    self.offset = frame.copy(self.old, self.new, self.offset)?;
                }
            }
            frames.clear();
            transactions.iter_mut().for_each(|(txn, _)| self.transaction(txn));
            let commits = Commits { transactions, position, ..Commits::default() };
            self.commits(&commits)?;
            self.position = position;
            all.extend(commits.transactions.into_iter().map(|(txn, _)| txn));
        }
        Ok(all)
    }

    /// Writes a span from where it is sound, and its keys. A print could tell that a row was there, so it goes with that.
    fn span(&mut self, span: &mut Span, sound_start: u64, length: u64) -> Result<()> {
        let (start, is_edited) = (self.offset, self.editor.may_change(span));
        let listed = keys::frames(self.old, span.bytes.end..length)?;
        let is_whole = !is_edited && span.events.start >= self.kept && sound_start == span.bytes.start;
        let is_kept = is_whole && listed.iter().all(|frame| frame.check(self.old).is_ok());
        self.keys = (!is_kept && !listed.is_empty()).then(Default::default);
        let transactions = self.groups(sound_start..span.bytes.end, is_edited)?;
        (span.bytes, span.activity) = (start..self.offset, Default::default());
        transactions.iter().for_each(|txn| span.activity.include(txn));
        if let Some((keys, _)) = self.keys.take() {
            let mut blocks = Vec::new();
            keys.encode(span.events.clone(), &mut blocks).and_then(|()| self.append(&blocks))?;
        } else {
            for frame in &listed {
                self.offset = frame.copy(self.old, self.new, self.offset)?;
            }
        }
        if listed.is_empty() {
            Ok(())
        } else {
            self.commits(&Commits { position: self.position, ..Commits::default() })
        }
    }

    fn transaction(&mut self, txn: &mut Transaction) {
        if txn.events.start < self.kept { discard::strip(txn) } else { self.editor.transaction(txn) }
    }
}

fn note_erased(txn: &mut Transaction, erased: Vec<(EventId, Oid, Op)>) {
    for (id, table, op) in erased {
        let (_, Counts { inserts, updates, deletes }) =
            txn.counts.iter_mut().find(|(own, _)| *own == table).expect("each row is counted");
        *match op {
            Op::Insert => inserts,
            Op::Delete => deletes,
            _ => updates,
        } -= 1;
        txn.notes.push((id, Note::Erased(table, op)));
        for changed in txn.changed.iter_mut().filter(|changed| changed.table == table && op == Op::Update) {
            changed.uniform = None;
        }
    }
    txn.notes.sort_by_key(|(id, _)| *id);
    txn.counts.retain(|(_, counts)| counts.total() > 0);
    for changed in &mut txn.changed {
        let updates = txn.counts.iter().find(|(table, _)| *table == changed.table).map(|(_, counts)| counts.updates);
        changed.rows = changed.rows.min(updates.unwrap_or(0));
    }
    txn.changed.retain(|changed| changed.rows > 0);
}

impl Journal {
    /// Has the writer seal the open segment if that has events before `end`, and waits for it.
    pub fn seal_before(self: &Arc<Self>, end: EventId) -> Result<()> {
        let view = self.view();
        let mut extents = view.extents().iter().rev();
        let Some((&open, _)) = extents.next().filter(|(_, open)| !open.is_empty) else { return Ok(()) };
        if extents.next().is_some_and(|(_, sealed)| sealed.end >= end) {
            return Ok(());
        }
        self.seal_soon(&view);
        drop(view);
        let started = Instant::now();
        while self.view().extents().keys().next_back() == Some(&open) {
            if started.elapsed() > SEAL_WAIT {
                return Err(Error::new(
                    error::Kind::Contended,
                    Code::CaptureLags,
                    "capture is in the middle of a transaction",
                )
                .hint("try again once `walback status` says that it is up to date"));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Rewrites the sealed segments that the editor may change, or that have something discarded.
    pub fn rewrite(self: &Arc<Self>, editor: &mut dyn Editor) -> Result<()> {
        self.sweep(Duration::ZERO)?;
        self.rewrite_where(editor, false)
    }

    fn rewrite_where(self: &Arc<Self>, editor: &mut dyn Editor, takes_all: bool) -> Result<()> {
        let numbers: Vec<u64> = self.view().extents().keys().rev().skip(1).rev().copied().collect();
        for number in numbers {
            // Each try that meets damage quarantines one more span.
            let mut known = None;
            loop {
                let _no_discard = self.retired.lock().expect("a discard panicked");
                let view = self.view();
                let is_news = known.replace(view.history().gaps.len()) != Some(view.history().gaps.len());
                match self.rewrite_one(&view, number, editor, takes_all) {
                    Err(error) if frame::is_damage(&error) && is_news => {}
                    done => break done?,
                }
            }
        }
        Ok(())
    }

    fn rewrite_one(self: &Arc<Self>, view: &View, number: u64, editor: &mut dyn Editor, is_due: bool) -> Result<()> {
        let path = self.segment_path(number);
        let extent = view.extents().get(&number).filter(|_| self.storage.length(&path).is_some());
        let Some(extent) = extent else { return Ok(()) };
        let Some(mut summary) = self.summary(number)?.filter(|own| own.end == extent.end) else {
            return Err(Error::failed(Code::JournalDamaged, format!("{} is damaged", path.display()))
                .hint("start `serve` again, which makes a gap of that"));
        };
        let kept = view.horizon().event;
        let quarantined: Vec<_> = view.quarantined().iter().filter(|own| own.segment == number).collect();
        let has_discarded = summary.start.first.max(extent.stripped) < kept;
        let has_damage = editor.drops_damage() && !quarantined.is_empty();
        if !(is_due || has_discarded || has_damage || summary.spans.iter().any(|span| editor.may_change(span))) {
            return Ok(());
        }
        self.storage.relieve();
        let old = &self.storage.open(&path)?;
        if DataDir::at(&self.segments).free_bytes().is_some_and(|free| free < RESERVE + extent.bytes) {
            return Err(Error::failed(Code::NoRoom, format!("there is no room to write {} anew", path.display()))
                .hint("make room on that disk, and try again"));
        }

        let draft = files::draft_of(&path)?;
        let new = File::from_parts(draft.reopen()?, draft.path());
        let layouts = summary.layouts.clone();
        let (catalog, position) = (view.catalog(), summary.start.position);
        let mut rewrite =
            Rewrite { old, new: &new, offset: 0, layouts: &layouts, kept, editor, catalog, keys: None, position };
        summary.gaps.extend(quarantined.iter().map(|own| own.gap.clone()));
        rewrite.append(&summary.opening()?)?;
        let gaps = summary.gaps.clone();
        rewrite.commits(&Commits { layouts: layouts.to_vec(), gaps, position, ..Commits::default() })?;
        for span in &mut summary.spans {
            let start = span.bytes.start;
            rewrite
                .span(span, view.sound_start(span), summary.length)
                .map_err(|error| self.met(error, number, start))?;
        }
        rewrite.commits(&Commits { position: summary.position, ..Commits::default() })?;
        summary.noted.iter_mut().for_each(|txn| rewrite.transaction(txn));
        summary.length = rewrite.offset;
        rewrite.append(&summary.closing()?)?;
        self.swap_in(draft, &summary, kept)
    }

    fn swap_in(&self, draft: tempfile::NamedTempFile, summary: &Summary, stripped: EventId) -> Result<()> {
        draft.as_file().sync_all()?;
        let mut head = self.head.write().expect("a reader panicked");
        // Their places are about to mean other bytes. After a crash here, the damage is found again.
        let others: Vec<_> = head.quarantined.iter().filter(|own| own.segment != summary.number).cloned().collect();
        (others.len() < head.quarantined.len()).then(|| damage::save(&self.segments, &others)).transpose()?;
        let mut files = self.files.lock().expect("a reader panicked");
        self.storage.replace(draft, &self.segment_path(summary.number))?;
        let generation = files.outdate(summary.number);
        summary.spans.iter().for_each(|span| self.index.insert(span).expect("the index cannot be written"));
        head.quarantined = Arc::new(others);
        head.rewritten(summary, generation, stripped);
        Ok(())
    }

    /// Makes a gap of the oldest sealed segment that only the disk has, and gives its room back. False if there is none.
    pub fn give_up_unarchived(self: &Arc<Self>, reason: &str) -> Result<bool> {
        let _no_discard = self.retired.lock().expect("a discard panicked");
        let view = self.view();
        let sealed = view.extents().keys().rev().skip(1).rev();
        for &number in sealed.filter(|number| !self.storage.is_archived(&self.segment_path(**number))) {
            let spans = self.summary(number)?.map(|own| own.spans).unwrap_or_default();
            if spans.iter().any(|span| !span.bytes.is_empty()) {
                self.quarantine(&spans, reason);
                return self.rewrite_one(&self.view(), number, &mut AsItIs, true).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Writes all of a journal anew, under the newest key. The data directory must be locked.
    pub fn encrypt(dir: &DataDir, identity: Identity) -> Result<()> {
        let (journal, mut writer) = Self::open(dir, identity)?;
        journal.seal_soon(&journal.view());
        writer.seal_if_due()?;
        journal.rewrite_where(&mut AsItIs, true)?;
        let known = journal.view().extents().clone();
        for number in journal.segment_numbers()?.into_iter().filter(|number| !known.contains_key(number)) {
            journal.storage.remove(&journal.segment_path(number))?;
        }
        match horizon::Remains::load(&journal.segments)? {
            _ if !horizon::path(&journal.segments).exists() => Ok(()),
            Some(remains) => remains.save(&journal.segments),
            None => files::write_atomically(&horizon::path(&journal.segments), &[]),
        }
    }
}
