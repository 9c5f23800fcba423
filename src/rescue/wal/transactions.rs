//! The transactions that committed in one database, each with what it wrote.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use rustc_hash::FxHashMap;

use super::reader::Reader;
use super::records::{Record, Storage, decode};
use crate::error::Result;
use crate::model::{Counts, Lsn, Oid, Op, Xid};

/// Relations go by their files, but for the locks.
#[derive(Clone, Default)]
pub struct Work {
    /// Its first record, as far as the scan has seen.
    pub first: Lsn,
    pub rows: BTreeMap<Oid, Counts>,
    /// The catalogs that all databases share.
    pub shared: BTreeSet<Oid>,
    pub locked: BTreeSet<Oid>,
    pub created: BTreeSet<Oid>,
    pub dropped: BTreeSet<Oid>,
}

#[derive(Clone)]
pub struct Committed {
    pub xid: Xid,
    pub subtransactions: Vec<u32>,
    /// Where its commit record begins and ends.
    pub lsn: Lsn,
    pub end: Lsn,
    pub time: DateTime<Utc>,
    pub work: Work,
    /// It began before the backup did, so that `work` may lack some.
    pub is_cut: bool,
}

pub struct Scan<'a> {
    pub reader: Reader<'a>,
    database: Oid,
    backup_start: Lsn,
    open: FxHashMap<u32, Work>,
    /// Those of the backup's checkpoint.
    pub first_xid: Xid,
    pub start_time: DateTime<Utc>,
    recent_xid: Xid,
    pub backup_end: Option<Lsn>,
    /// Where a tablespace was first made outside of the data directory.
    pub new_tablespace: Option<Lsn>,
    /// Of any database.
    pub last_commit: Option<DateTime<Utc>>,
}

impl Work {
    fn absorb(&mut self, other: Self) {
        self.first = self.first.min(other.first);
        for (file, counts) in other.rows {
            let sum = self.rows.entry(file).or_default();
            counts.by_op().into_iter().for_each(|(op, n)| sum.add(op, n));
        }
        self.shared.extend(other.shared);
        self.locked.extend(other.locked);
        self.created.extend(other.created);
    }
}

impl<'a> Scan<'a> {
    /// `checkpoint` stands at the backup's checkpoint, and `reader` at its start. `None` if the WAL has no checkpoint there.
    pub fn new(checkpoint: &mut Reader, reader: Reader<'a>, database: Oid) -> Result<Option<Self>> {
        let Some((_, record)) = checkpoint.next()? else { return Ok(None) };
        let (_, Record::Checkpoint { next_xid, time }) = decode(record, 0) else { return Ok(None) };
        Ok(Some(Self {
            backup_start: reader.position(),
            reader,
            database,
            open: FxHashMap::default(),
            first_xid: Xid(next_xid),
            start_time: time,
            recent_xid: Xid(next_xid),
            backup_end: None,
            new_tablespace: None,
            last_commit: None,
        }))
    }

    /// No transaction that is yet to commit has written anything before it.
    pub fn oldest_open(&self) -> Lsn {
        self.open.values().map(|work| work.first).fold(self.reader.position(), Lsn::min)
    }

    fn work(&mut self, xid: u32, lsn: Lsn) -> &mut Work {
        self.open.entry(xid).or_insert_with(|| Work { first: lsn, ..Work::default() })
    }

    fn count(&mut self, (xid, lsn): (u32, Lsn), storage: Storage, op: Op, rows: usize) {
        if storage.database == self.database {
            self.work(xid, lsn).rows.entry(storage.file).or_default().add(op, rows as u64);
        } else if storage.database == 0 {
            self.work(xid, lsn).shared.insert(storage.file);
        }
    }

    /// The next that has written anything here, or may have. `None` at the end of the WAL, or past `last`.
    pub fn next(&mut self, last: Lsn) -> Result<Option<Committed>> {
        while self.reader.position() <= last {
            let version = self.reader.version();
            let Some((lsn, record)) = self.reader.next()? else { break };
            let (xid, record) = decode(record, version);
            match record {
                Record::BackupEnd { start } if start == self.backup_start => self.backup_end = Some(lsn),
                Record::Tablespace => _ = self.new_tablespace.get_or_insert(lsn),
                Record::Inserts(storage, places) => self.count((xid, lsn), storage, Op::Insert, places.len()),
                Record::Update(storage, ..) => self.count((xid, lsn), storage, Op::Update, 1),
                Record::Delete(storage, ..) => self.count((xid, lsn), storage, Op::Delete, 1),
                Record::Created(storage) if storage.database == self.database && xid != 0 => {
                    self.work(xid, lsn).created.insert(storage.file);
                }
                Record::Locks(locks) => {
                    for [xid, database, relation] in locks {
                        if database == self.database {
                            self.work(xid, lsn).locked.insert(relation);
                        }
                    }
                }
                Record::End { is_commit, time, mut xids, dropped } => {
                    let mut work = Work { first: lsn, ..Work::default() };
                    xids.iter().filter_map(|xid| self.open.remove(xid)).for_each(|part| work.absorb(part));
                    let xid = self.recent_xid.widen(xids.remove(0));
                    self.recent_xid = self.recent_xid.max(xid);
                    self.last_commit = self.last_commit.max(is_commit.then_some(time));
                    work.dropped =
                        dropped.iter().filter(|own| own.database == self.database).map(|own| own.file).collect();
                    let is_cut = xid < self.first_xid;
                    if is_commit && (is_cut || !work.rows.is_empty() || !work.shared.is_empty()) {
                        let end = self.reader.position();
                        return Ok(Some(Committed { xid, subtransactions: xids, lsn, end, time, work, is_cut }));
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }
}
