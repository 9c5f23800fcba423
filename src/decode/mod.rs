//! Bytes from the replication slot into the model. No I/O.

mod json;
pub mod pgoutput;
pub mod signed;
pub mod wal2json;

use bytes::{Bytes, TryGetError};
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::error::{Code, Error};
use crate::model::{Lsn, Oid, RowChange};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum, utoipa::ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Plugin {
    #[default]
    Pgoutput,
    Wal2json,
}

fn malformed(why: &str) -> Error {
    Error::failed(Code::BadStream, "the replication stream cannot be decoded").detail(why)
}

impl From<TryGetError> for Error {
    fn from(_: TryGetError) -> Self {
        malformed("a message is cut short")
    }
}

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
    /// A change to this table whose values cannot be had.
    Lost(Oid),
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
