//! Where the journal begins once its oldest transactions have been discarded, and what it remembers of those.
//!
//! Always: a table copy is used only if it holds every discarded write to its table.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use chrono::{DateTime, TimeDelta, Utc};
use fs_err::File;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::frame::{self, Frame, Kind};
use super::{TableCopy, Window};
use crate::error::{Code, Error, Result};
use crate::files::write_atomically;
use crate::model::{EventId, Gap, Lsn, Oid, Transaction, Xid, time};

const LABELS_KEPT: usize = 10_000;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Horizon {
    /// The first event that is kept.
    pub event: EventId,
    /// Every transaction that committed at or after these is kept, and so is every one with a higher xid.
    pub lsn: Lsn,
    pub time: DateTime<Utc>,
    pub xid: Xid,
    /// The disk limit moved it last.
    pub is_forced: bool,
    /// No copy from before this is used, because of a gap that is no longer listed.
    pub unbroken_from: Lsn,
    pub(super) written: BTreeMap<Oid, Written>,
    /// The hashes of the discarded labels. `None` if they are not known, so that any may be among them.
    pub(super) labels: Option<BTreeSet<u64>>,
    /// The first segment that is kept, and the position at the end of the one before.
    pub(super) segment: u64,
    pub(super) position: Lsn,
}

/// The discarded writes to one table.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Written {
    pub highest: Xid,
    /// The copies that were found to hold them all, by their LSN.
    pub held_by: Vec<Lsn>,
}

/// The file: the horizon, with the schema changes, undo marks and gaps of the segments that are gone.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Remains {
    pub horizon: Horizon,
    pub noted: Vec<Transaction>,
    pub gaps: Vec<Gap>,
}

impl Horizon {
    /// Without a copy: whether the table's creation is still a base.
    pub(super) fn admits(&self, table: Oid, copy: Option<&TableCopy>) -> bool {
        self.written.get(&table).is_none_or(|written| {
            copy.is_some_and(|copy| written.highest < copy.snapshot.horizon() || written.held_by.contains(&copy.lsn))
        })
    }

    pub(super) fn pass(&mut self, txn: &Transaction) {
        if self.event == 0 {
            self.labels = Some(BTreeSet::new());
        }
        if let Some(labels) = &mut self.labels {
            labels.extend(txn.labels().map(|label| xxh3_64(label.as_bytes())));
        }
        self.labels.take_if(|labels| labels.len() > LABELS_KEPT);
        self.event = txn.events.end;
        self.lsn = Lsn(txn.lsn.0 + 1);
        self.xid = self.xid.max(txn.xid);
        self.time = self.time.max(txn.time + TimeDelta::microseconds(1));
    }

    /// Whether a discarded transaction may have been in the window.
    pub fn cuts(&self, window: &Window) -> bool {
        self.event > 0
            && *window.lsns.start() < self.lsn
            && *window.times.start() < self.time
            && *window.xids.start() <= self.xid
    }

    pub fn may_have_had(&self, label: &str) -> bool {
        self.labels.as_ref().is_none_or(|labels| labels.contains(&xxh3_64(label.as_bytes())))
    }

    pub fn describe(&self) -> String {
        format!("history from before {} (LSN {}) has been discarded", time::format(self.time), self.lsn)
    }

    pub fn refusal(&self, title: &str) -> Error {
        Error::refused(Code::Discarded, title).detail(self.describe()).hint("start from a later copy of the database")
    }
}

pub(super) fn path(segments: &Path) -> PathBuf {
    segments.join("horizon")
}

impl Remains {
    /// `None` if it is damaged. What it stood for then shows as a gap, as missing segments do.
    pub fn load(segments: &Path) -> Result<Option<Self>> {
        let file = match File::open(path(segments)) {
            Err(why) if why.kind() == ErrorKind::NotFound => return Ok(Some(Self::default())),
            opened => opened?,
        };
        let body = frame::sound(Frame::at(&file, 0).and_then(|frame| frame.body(&file)))?;
        Ok(body.map(|body| serde_json::from_slice(&body)).transpose()?)
    }

    pub fn save(&self, segments: &Path) -> Result<()> {
        let mut block = Vec::new();
        frame::encode(Kind::Summary, &serde_json::to_vec(self)?, &mut block)?;
        write_atomically(&path(segments), &block)
    }
}
