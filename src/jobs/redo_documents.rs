//! The parts of a plan or a job that only a redo has.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::transactions::Transactions;
use crate::model::Lsn;
use crate::repair::SetAsideReason;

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
pub enum SetAsideUnit {
    /// Only the change that does not fit; the rest of its transaction is applied
    Change,
    /// Its whole transaction
    #[default]
    Transaction,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct AsideGroup {
    #[serde(flatten)]
    pub reason: SetAsideReason,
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
