//! The few kinds of WAL record that a rescue looks into.

use chrono::{DateTime, Utc};

use super::reader::{RECORD_HEADER, number};
use crate::model::{Lsn, Oid};
use crate::rescue::place::Place;

/// From 1970 to 2000, in microseconds.
const POSTGRES_EPOCH: i64 = 946_684_800_000_000;

/// A relation's files. The database is 0 for a catalog that all share.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Storage {
    pub database: Oid,
    pub file: Oid,
}

pub enum Record {
    Checkpoint {
        next_xid: u64,
        time: DateTime<Utc>,
    },
    BackupEnd {
        start: Lsn,
    },
    /// A commit or an abort, of the first of `xids` and its subtransactions.
    End {
        is_commit: bool,
        time: DateTime<Utc>,
        xids: Vec<u32>,
        dropped: Vec<Storage>,
    },
    Created(Storage),
    /// ACCESS EXCLUSIVE locks, each with its transaction, database and relation.
    Locks(Vec<[u32; 3]>),
    Tablespace,
    Inserts(Storage, Vec<Place>),
    /// With whether it left all indexed columns alone.
    Update(Storage, Place, Place, bool),
    /// With whether the row went to another partition.
    Delete(Storage, Place, bool),
    Other,
}

fn word(bytes: &[u8], at: usize) -> u32 {
    number::<4>(bytes, at) as u32
}

fn storage(bytes: &[u8], at: usize) -> Storage {
    Storage { database: word(bytes, at + 4), file: word(bytes, at + 8) }
}

/// The relation of its first block, the numbers of its first two, and its main data.
fn parts(record: &[u8], version: u32) -> (Storage, [Option<u32>; 2], &[u8]) {
    let compressed = if version == 14 { 0x02 } else { 0x1C };
    let (mut first, mut blocks, mut at, mut payload, mut main) = (None, [None; 2], RECORD_HEADER, 0, 0);
    while at + payload < record.len() {
        match record[at] {
            255 => (main, at) = (number::<1>(record, at + 1), record.len()),
            254 => (main, at) = (number::<4>(record, at + 1), record.len()),
            253 => at += 3,
            252 => at += 5,
            id => {
                let flags = number::<1>(record, at + 1);
                payload += number::<2>(record, at + 2) as usize;
                at += 4;
                if flags & 0x10 != 0 {
                    let image = number::<1>(record, at + 4);
                    payload += number::<2>(record, at) as usize;
                    at += if image & 1 != 0 && image & compressed != 0 { 7 } else { 5 };
                }
                if flags & 0x80 == 0 {
                    first.get_or_insert(storage(record, at));
                    at += 12;
                }
                if let Some(block) = blocks.get_mut(id as usize) {
                    *block = Some(word(record, at));
                }
                at += 4;
            }
        }
    }
    (first.unwrap_or_default(), blocks, &record[record.len().saturating_sub(main as usize)..])
}

fn end(xid: u32, info: u8, data: &[u8], version: u32) -> Record {
    let has = if info & 0x80 == 0 { 0 } else { word(data, 8) };
    let mut at = 12 + if has & 0x1 == 0 { 0 } else { 8 };
    let mut list = |flag: u32, size: usize| {
        let count = if has & flag == 0 { 0 } else { word(data, at) as usize };
        let first = at + 4;
        at += if has & flag == 0 { 0 } else { 4 + count * size };
        (0..count).map(move |n| first + n * size)
    };
    let subtransactions = list(0x2, 4);
    let dropped = list(0x4, 12).map(|at| storage(data, at)).collect();
    _ = (list(0x100, if version >= 18 { 16 } else { 12 }), list(0x8, 16));
    let own = if has & 0x10 == 0 { xid } else { word(data, at) };
    let time = DateTime::from_timestamp_micros(number::<8>(data, 0) as i64 + POSTGRES_EPOCH).unwrap_or_default();
    let xids = std::iter::once(own).chain(subtransactions.map(|at| word(data, at))).collect();
    Record::End { is_commit: matches!(info & 0x70, 0x00 | 0x30), time, xids, dropped }
}

/// With the transaction that wrote it, or 0.
pub fn decode(record: &[u8], version: u32) -> (u32, Record) {
    let (xid, info, manager) = (word(record, 4), record[16] & 0xF0, record[17]);
    if manager > 10 {
        return (xid, Record::Other);
    }
    let (file, blocks, data) = parts(record, version);
    let place = |block: Option<u32>, at: usize| Place::new(block.unwrap_or(0), number::<2>(data, at) as u16);
    let decoded = match (manager, if manager == 0 { info } else { info & 0x70 }) {
        (0, 0x00 | 0x10) => Record::Checkpoint {
            next_xid: number::<8>(data, 24),
            time: DateTime::from_timestamp(number::<8>(data, 64) as i64, 0).unwrap_or_default(),
        },
        (0, 0x50) => Record::BackupEnd { start: Lsn(number::<8>(data, 0)) },
        (1, 0x00 | 0x20 | 0x30 | 0x40) => end(xid, info, data, version),
        (2, 0x10) => Record::Created(storage(data, 0)),
        (5, 0x00) if data.get(4).is_some_and(|first| *first != 0) => Record::Tablespace,
        (8, 0x00) => {
            let lock = |n: usize| [4, 8, 12].map(|at| word(data, at + 12 * n));
            Record::Locks((0..word(data, 0) as usize).map(lock).collect())
        }
        (9, 0x50) => {
            let on_new_page = |n: usize| Place::new(blocks[0].unwrap_or(0), n as u16 + 1);
            let inserted = |n: usize| if info & 0x80 == 0 { place(blocks[0], 4 + 2 * n) } else { on_new_page(n) };
            Record::Inserts(file, (0..number::<2>(data, 2) as usize).map(inserted).collect())
        }
        (10, 0x00) => Record::Inserts(file, vec![place(blocks[0], 0)]),
        (10, 0x10) => Record::Delete(file, place(blocks[0], 4), number::<1>(data, 7) & 0x10 != 0),
        (10, 0x20 | 0x40) => {
            Record::Update(file, place(blocks[1].or(blocks[0]), 4), place(blocks[0], 12), info & 0x70 == 0x40)
        }
        _ => Record::Other,
    };
    (xid, decoded)
}
