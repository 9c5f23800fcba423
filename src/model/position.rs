//! WAL positions, transaction ids and snapshots.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use utoipa::ToSchema;

use crate::error::{Code, Error, Result};

/// A position in the write-ahead log, such as `0/16B3748`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct Lsn(pub u64);

/// A 64-bit transaction id, in decimal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, ToSchema)]
#[schema(value_type = String)]
pub struct Xid(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let half = |part: &str| if part.starts_with('+') { None } else { u32::from_str_radix(part, 16).ok() };
        let halves = text.trim().split_once('/').and_then(|(high, low)| half(high).zip(half(low)));
        halves.map(|(high, low)| Self(u64::from(high) << 32 | u64::from(low))).ok_or_else(|| {
            Error::usage(Code::BadLsn, format!("{text:?} is not an LSN"))
                .hint("write two hexadecimal numbers with a slash, such as 0/16B3748, as `walback log` prints them")
        })
    }
}

impl Xid {
    /// The lowest three are no user's transaction. A rescue gives them to work whose transaction is unknown.
    pub fn is_normal(self) -> bool {
        self.0 >= 3
    }

    /// The 64-bit id nearest to `self` that ends in these 32 bits.
    pub fn widen(self, short: u32) -> Self {
        let distance = short.wrapping_sub(self.0 as u32) as i32;
        Self(self.0.checked_add_signed(distance.into()).unwrap_or(short.into()))
    }
}

impl fmt::Display for Xid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Xid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().parse().map(Self).map_err(|_| {
            Error::usage(Code::BadXid, format!("{text:?} is not a transaction id"))
                .hint("write a whole number, as `walback log` prints it")
        })
    }
}

// Strings in JSON, where a number would lose digits; integers in the journal.
macro_rules! text_or_integer {
    ($($name:ident),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                if to.is_human_readable() { to.collect_str(self) } else { to.serialize_u64(self.0) }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                if from.is_human_readable() {
                    String::deserialize(from)?.parse().map_err(de::Error::custom)
                } else {
                    u64::deserialize(from).map(Self)
                }
            }
        }
    )*};
}
text_or_integer!(Lsn, Xid);

/// Which committed transactions a PostgreSQL snapshot sees. That is not always a prefix of the commit order.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Snapshot {
    next: Xid,
    running: Vec<Xid>,
}

impl From<Snapshot> for String {
    fn from(snapshot: Snapshot) -> Self {
        let running: Vec<_> = snapshot.running.iter().map(Xid::to_string).collect();
        format!("{}:{}:{}", snapshot.horizon(), snapshot.next, running.join(","))
    }
}

impl TryFrom<String> for Snapshot {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl Snapshot {
    /// It sees every committed transaction below this one.
    pub fn horizon(&self) -> Xid {
        self.running.first().copied().unwrap_or(self.next)
    }

    /// It sees no transaction from this one on.
    pub fn next(&self) -> Xid {
        self.next
    }

    pub fn sees(&self, xid: Xid) -> bool {
        xid < self.next && self.running.binary_search(&xid).is_err()
    }
}

impl FromStr for Snapshot {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parts = text.split([':', ',']).skip(1).filter(|part| !part.is_empty()).map(str::parse);
        Ok(Self { next: parts.next().unwrap_or_else(|| text.parse())?, running: parts.collect::<Result<_>>()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lsn_reads_either_case_and_nothing_else() {
        assert_eq!(" a/00b3748f ".parse::<Lsn>().unwrap().to_string(), "A/B3748F");
        for bad in ["", "12", "0/", "/1", "0/G", "+1/2", "1/2/3", "100000000/0"] {
            assert_eq!(bad.parse::<Lsn>().unwrap_err().problem.code, "bad_lsn", "{bad}");
        }
    }

    #[test]
    fn xids_widen_across_an_epoch() {
        assert_eq!(Xid((1 << 32) - 5).widen(7), Xid((1 << 32) + 7));
        assert_eq!(Xid((1 << 32) + 7).widen(u32::MAX), Xid((1 << 32) - 1));
        assert_eq!(Xid(700).widen(4_000_000_000), Xid(4_000_000_000));
    }

    #[test]
    fn a_snapshot_misses_running_and_future_transactions() {
        let snapshot: Snapshot = "10:20:10,14".parse().unwrap();
        assert_eq!([9, 10, 13, 14, 19, 20].map(|n| snapshot.sees(Xid(n))), [true, false, true, false, true, false]);
    }
}
