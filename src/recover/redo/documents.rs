//! What a redo is asked to do and what it reports, as they are stored and as the API has them.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::model::time::{self, ReadTime};
use crate::model::{Lsn, Op, Transaction, Xid};
use crate::plan::replay::{MapFile, Reach, Reason, Settling};
use crate::plan::{Selection, one_or_many};
use crate::recover::{Transactions, Values};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Ddl {
    /// Replay the schema changes that are not left out
    #[default]
    On,
    /// Keep the target's schema as it is
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Grain {
    /// Only the change that does not fit; the rest of its transaction is applied
    Change,
    /// Its whole transaction
    #[default]
    Transaction,
}

/// What a redo and a follower have in common.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Terms {
    /// A connection string, or the name of one.
    pub target: String,
    pub start_at: Option<String>,
    pub except: Vec<Selection>,
    pub delta: Vec<String>,
    pub map: MapFile,
    pub ddl: Ddl,
    pub grain: Grain,
    pub reach: Reach,
    pub two_way: Option<Settling>,
}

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

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AsideGroup {
    #[serde(flatten)]
    pub reason: Reason,
    pub changes: u64,
}

/// All that waits in a target's list, from any run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct SetAside {
    pub changes: u64,
    /// Up to 100.
    pub groups: Vec<AsideGroup>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct RedoWork {
    /// Its host, port and database.
    pub target: String,
    /// Before the run, the target held every transaction that committed before this.
    pub from_lsn: Lsn,
    /// The same for afterwards.
    pub to_lsn: Lsn,
    /// When the last of those committed, if the run came past any.
    pub to_time: Option<DateTime<Utc>>,
    /// How many of the source's transactions it applies, in whole or in part.
    pub applied: u64,
    /// Those of which `except` takes some or all, and the undos of such work.
    pub left_out: Transactions,
    /// Those of which some changes were applied and others set aside.
    pub applied_in_part: Transactions,
    /// A preview cannot tell what the run will add to it; a dry run can.
    pub set_aside: SetAside,
    /// Tables that the journal does not cover, and that stay as the copy has them.
    pub unprotected: Vec<String>,
}

/// A change that did not fit, under the names that the source had at the time.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AsideChange {
    pub id: String,
    pub target: String,
    pub xid: Xid,
    pub lsn: Lsn,
    pub time: DateTime<Utc>,
    #[serde(flatten)]
    pub reason: Reason,
    pub table: Option<String>,
    pub op: Op,
    /// Empty if the table has no key.
    pub key_columns: Vec<String>,
    /// If only some of its cells are set aside, those.
    pub columns: Vec<String>,
    #[schema(value_type = Option<Object>)]
    pub before: Option<Values>,
    #[schema(value_type = Option<Object>)]
    pub after: Option<Values>,
    /// For a schema change, the start of its statement.
    pub statement: Option<String>,
}

/// Which set-aside changes to retry or discard. The fields intersect.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema, clap::Args)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct AsideChoice {
    /// The follower, named target or connection string; needed only if several targets have changes set aside
    #[arg(long, value_name = "TARGET")]
    pub target: Option<String>,
    /// Only this change
    #[arg(long, num_args = 1.., value_parser = crate::plan::not_a_password)]
    #[serde(deserialize_with = "one_or_many")]
    pub id: Vec<String>,
    /// Only the changes of this transaction
    #[arg(long, num_args = 1.., value_parser = crate::plan::not_a_password)]
    #[serde(deserialize_with = "one_or_many")]
    pub xid: Vec<String>,
    /// Every change; a discard must say so
    #[arg(long, conflicts_with_all = ["id", "xid"])]
    pub all: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AsideOutcome {
    /// After a retry, `partial` while any change is still set aside.
    pub outcome: crate::model::Outcome,
    pub target: String,
    /// How many were applied, or discarded.
    pub settled: u64,
    pub set_aside: SetAside,
}

/// The name of a point, a follower or a target becomes part of a path and of commands that we suggest.
pub fn check_name(noun: &str, name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if is_plain && name.len() <= 50 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name != "now" {
        return Ok(());
    }
    Err(Error::usage("bad_name", format!("that cannot be the name of a {noun}"))
        .hint("use up to 50 letters, digits, dots, dashes and underscores, beginning with a letter or a digit; `now` is taken"))
}
