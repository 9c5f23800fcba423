//! The place where a redo or an export of a past table stops.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::time::{self, ReadTime};
use crate::model::{Lsn, Transaction};

/// The last transaction to apply.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    Lsn(Lsn),
    Time(DateTime<Utc>),
}

impl Stop {
    pub fn parse(typed: &str, read: ReadTime) -> Result<Self> {
        let is_lsn =
            |(high, low): (&str, &str)| high.trim().bytes().all(|byte| byte.is_ascii_hexdigit()) && !low.contains('/');
        if typed.split_once('/').is_some_and(is_lsn) {
            typed.parse().map(Self::Lsn)
        } else {
            Ok(Self::Time(read(typed)?.last))
        }
    }

    /// In a form that means the same tomorrow.
    pub fn exact(self) -> String {
        match self {
            Self::Lsn(lsn) => lsn.to_string(),
            Self::Time(instant) => time::format(instant),
        }
    }

    pub fn admits(self, txn: &Transaction) -> bool {
        match self {
            Self::Lsn(last) => txn.lsn <= last,
            Self::Time(last) => txn.time <= last,
        }
    }
}
