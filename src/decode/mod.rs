//! Bytes from the replication slot into the model. No I/O.

pub mod pgoutput;
pub mod signed;

use bytes::Bytes;
use chrono::{DateTime, Utc};

use crate::model::{Lsn, Oid, RowChange};

/// What an output plugin says, in the order that it says it.
#[derive(Debug, PartialEq)]
pub enum Decoded {
    Begin {
        xid: u32,
        lsn: Lsn,
        time: DateTime<Utc>,
    },
    Origin(String),
    Row(RowChange),
    Truncate(Vec<Oid>),
    /// A transactional message. Anyone can emit one.
    Message {
        prefix: String,
        content: Bytes,
    },
    Commit {
        end: Lsn,
    },
}
