//! The sled queue: one entry for each span of a segment, in commit order, with indexes by LSN, time, xid and table.
//!
//! sled's `flush` does not fsync, so the index is never trusted across a restart: it is rebuilt from the segments.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use chrono::{DateTime, Utc};
use fs_err as fs;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::{Activity, Counts, EventId, Lsn, Note, Oid, Op, Transaction, Xid};
use crate::vault;

/// A run of whole groups in one segment.
#[derive(Clone, Serialize, Deserialize)]
pub struct Span {
    pub segment: u64,
    pub bytes: Range<u64>,
    pub events: Range<EventId>,
    pub transactions: u64,
    pub lsns: RangeInclusive<Lsn>,
    pub micros: RangeInclusive<i64>,
    pub xids: RangeInclusive<Xid>,
    pub tables: BTreeSet<Oid>,
    pub activity: Activity,
}

fn stretch<T: Ord + Copy>(range: &mut RangeInclusive<T>, to: T) {
    *range = to.min(*range.start())..=to.max(*range.end());
}

fn overlap<T: Ord>(a: &RangeInclusive<T>, b: &RangeInclusive<T>) -> bool {
    a.start() <= b.end() && b.start() <= a.end()
}

/// The tables whose rows or definitions a transaction touched.
fn tables(transaction: &Transaction) -> impl Iterator<Item = Oid> {
    let defined = transaction.notes.iter().filter_map(|(_, note)| match note {
        Note::Schema(change) => Some(change.touched()),
        _ => None,
    });
    transaction.tables().chain(defined.flatten()).chain(transaction.erased().map(|(table, _)| table))
}

impl Span {
    pub fn new(segment: u64, offset: u64, first: &Transaction) -> Self {
        let micros = first.time.timestamp_micros();
        Self {
            segment,
            bytes: offset..offset,
            events: first.events.clone(),
            transactions: 0,
            lsns: first.lsn..=first.lsn,
            micros: micros..=micros,
            xids: first.xid..=first.xid,
            tables: BTreeSet::new(),
            activity: Activity::default(),
        }
    }

    /// An undo counts as one.
    pub fn has_commands(&self) -> bool {
        self.activity.work.keys().any(|work| work.is_undo || matches!(work.op, Op::Ddl | Op::Truncate))
    }

    /// Its transactions as if they were one, if they did nothing but write rows. What does not matter as a whole need not
    /// be read.
    pub fn as_one(&self) -> Option<Transaction> {
        if self.has_commands() {
            return None;
        }
        let mut counts: BTreeMap<Oid, Counts> = BTreeMap::new();
        for (work, tally) in &self.activity.work {
            counts.entry(work.table).or_default().add(work.op, tally.rows);
        }
        let (xid, lsn, time, origin, changed, author, notes) = Default::default();
        let (events, counts) = (self.events.clone(), counts.into_iter().collect());
        Some(Transaction { xid, lsn, time, origin, events, counts, changed, author, notes })
    }

    pub fn include(&mut self, transaction: &Transaction, end: u64) {
        self.bytes.end = end;
        self.events.end = transaction.events.end;
        self.transactions += 1;
        stretch(&mut self.lsns, transaction.lsn);
        stretch(&mut self.micros, transaction.time.timestamp_micros());
        stretch(&mut self.xids, transaction.xid);
        self.tables.extend(tables(transaction));
        self.activity.include(transaction);
    }
}

/// Which transactions to read. All of its conditions must hold.
#[derive(Clone, Debug)]
pub struct Window {
    pub events: Range<EventId>,
    pub lsns: RangeInclusive<Lsn>,
    pub times: RangeInclusive<DateTime<Utc>>,
    pub xids: RangeInclusive<Xid>,
    pub tables: Option<BTreeSet<Oid>>,
}

impl Default for Window {
    fn default() -> Self {
        Self {
            events: 0..EventId::MAX,
            lsns: Lsn(0)..=Lsn(u64::MAX),
            times: DateTime::<Utc>::MIN_UTC..=DateTime::<Utc>::MAX_UTC,
            xids: Xid(0)..=Xid(u64::MAX),
            tables: None,
        }
    }
}

impl Window {
    pub fn from_event(first: EventId) -> Self {
        Self { events: first..EventId::MAX, ..Self::default() }
    }

    /// Whether it names where to start, by position, time or xid.
    pub fn has_floor(&self) -> bool {
        let floor = |window: &Self| (*window.lsns.start(), *window.times.start(), *window.xids.start());
        floor(self) != floor(&Self::default())
    }

    pub fn admits(&self, transaction: &Transaction) -> bool {
        transaction.events.start < self.events.end
            && self.events.start < transaction.events.end
            && self.lsns.contains(&transaction.lsn)
            && self.times.contains(&transaction.time)
            && self.xids.contains(&transaction.xid)
            && self.tables.as_ref().is_none_or(|wanted| tables(transaction).any(|table| wanted.contains(&table)))
    }

    /// Whether it admits every transaction of the span, tables aside.
    pub fn covers(&self, span: &Span) -> bool {
        fn within<T: Ord>(inner: &RangeInclusive<T>, outer: &RangeInclusive<T>) -> bool {
            outer.contains(inner.start()) && outer.contains(inner.end())
        }
        self.events.start <= span.events.start
            && span.events.end <= self.events.end
            && within(&span.lsns, &self.lsns)
            && within(&span.micros, &(self.times.start().timestamp_micros()..=self.times.end().timestamp_micros()))
            && within(&span.xids, &self.xids)
    }

    pub fn may_admit(&self, span: &Span) -> bool {
        span.events.start < self.events.end
            && self.events.start < span.events.end
            && overlap(&self.lsns, &span.lsns)
            && overlap(&(self.times.start().timestamp_micros()..=self.times.end().timestamp_micros()), &span.micros)
            && overlap(&self.xids, &span.xids)
            && self.tables.as_ref().is_none_or(|wanted| !wanted.is_disjoint(&span.tables))
    }
}

pub struct Index {
    /// The span's last event id → the span.
    queue: sled::Tree,
    /// Each maps a new highest value to the queue key of the span that reached it. Neither xids nor clocks rise
    /// in commit order, but nothing at or above a value can lie before the first span that reached it.
    by_lsn: sled::Tree,
    by_time: sled::Tree,
    by_xid: sled::Tree,
    /// Table OID → the queue key of the first span that holds it.
    by_table: sled::Tree,
}

fn time_key(micros: i64) -> u64 {
    micros.max(0) as u64
}

impl Index {
    /// Without a path it is temporary.
    pub fn create(path: Option<&Path>) -> Result<Self> {
        path.filter(|path| path.exists()).map(fs::remove_dir_all).transpose()?;
        path.map(crate::files::create_private_dir).transpose()?;
        let config = path.map_or_else(|| sled::Config::new().temporary(true), |path| sled::Config::new().path(path));
        // Without a timer it writes only while the writer does, which has made sure of room.
        let db = config.cache_capacity(8 << 20).flush_every_ms(None).open()?;
        Ok(Self {
            queue: db.open_tree("queue")?,
            by_lsn: db.open_tree("by_lsn")?,
            by_time: db.open_tree("by_time")?,
            by_xid: db.open_tree("by_xid")?,
            by_table: db.open_tree("by_table")?,
        })
    }

    pub fn insert(&self, span: &Span) -> Result<()> {
        let key = (span.events.end - 1).to_be_bytes();
        self.queue.insert(key, vault::seal(postcard::to_stdvec(span)?)?)?;
        let highest = [span.lsns.end().0, time_key(*span.micros.end()), span.xids.end().0];
        for (tree, value) in [&self.by_lsn, &self.by_time, &self.by_xid].into_iter().zip(highest) {
            if tree.range(value.to_be_bytes()..).next().is_none() {
                tree.insert(value.to_be_bytes(), &key)?;
            }
        }
        for table in &span.tables {
            if !self.by_table.contains_key(table.to_be_bytes())? {
                self.by_table.insert(table.to_be_bytes(), &key)?;
            }
        }
        Ok(())
    }

    /// Forgets the spans that end at or before an event.
    pub fn remove_before(&self, end: EventId) -> Result<()> {
        for key in self.queue.range(..end.to_be_bytes()).keys() {
            self.queue.remove(key?)?;
        }
        // The last such entry stays: a lower value may still lie in any span after it.
        for tree in [&self.by_lsn, &self.by_time, &self.by_xid] {
            while tree.iter().values().nth(1).transpose()?.is_some_and(|key| key[..] < end.to_be_bytes()[..]) {
                tree.pop_min()?;
            }
        }
        Ok(())
    }

    /// The spans that end at or before event `end`, from the first that can hold something in the window to
    /// the one that holds its last event.
    pub fn spans(
        &self,
        window: &Window,
        end: EventId,
    ) -> Result<impl DoubleEndedIterator<Item = Result<Span>> + use<>> {
        let id =
            |key: Option<sled::IVec>| key.and_then(|key| key.first_chunk().copied()).map_or(end, u64::from_be_bytes);
        let lowest = [window.lsns.start().0, time_key(window.times.start().timestamp_micros()), window.xids.start().0];
        let mut first = window.events.start;
        for (tree, value) in [&self.by_lsn, &self.by_time, &self.by_xid].into_iter().zip(lowest) {
            first = first.max(id(tree.range(value.to_be_bytes()..).values().next().transpose()?));
        }
        if let Some(tables) = &window.tables {
            let mut earliest = end;
            for table in tables {
                earliest = earliest.min(id(self.by_table.get(table.to_be_bytes())?));
            }
            first = first.max(earliest);
        }
        let last = self.queue.range(window.events.end.saturating_sub(1).to_be_bytes()..).keys().next().transpose()?;
        let end = end.min(id(last).saturating_add(1));
        let entries = self.queue.range(first.min(end).to_be_bytes()..end.to_be_bytes()).values();
        Ok(entries.map(|entry| Ok(postcard::from_bytes(&vault::unseal(&entry?)?)?)))
    }
}

#[test]
fn a_search_reads_no_span_past_its_window() {
    let index = Index::create(None).unwrap();
    for first in (0..100).step_by(10) {
        let (tables, activity) = Default::default();
        let lsns = Lsn(first)..=Lsn(first);
        let micros = 0..=0;
        let xids = Xid(first)..=Xid(first);
        let events = first..first + 10;
        let span = Span { segment: 1, bytes: 0..0, events, transactions: 1, lsns, micros, xids, tables, activity };
        index.insert(&span).unwrap();
    }
    let cases: [(Range<EventId>, &[EventId]); 4] =
        [(15..30, &[10, 20]), (15..31, &[10, 20, 30]), (0..1, &[0]), (75..EventId::MAX, &[70, 80])];
    for (events, wanted) in cases {
        let spans = index.spans(&Window { events, ..Window::default() }, 90).unwrap();
        assert_eq!(spans.map(|span| span.unwrap().events.start).collect::<Vec<_>>(), wanted);
    }
}
