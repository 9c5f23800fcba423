//! What a two-way follower says in its target's WAL, for the `serve` of that database.

use serde::{Deserialize, Serialize};

use super::clock::{Clock, NodeId};
use super::{Encoding, Image, Lsn, Oid};

/// The origin under which a transaction with a [`Relay::Mark`] is journaled.
pub const PEER_ORIGIN: &str = "walback";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Relay {
    /// The transaction is not this node's own work. Only what its deliveries hold may go further.
    Mark,
    /// What the node had just before the transaction, and how many transactions have so far left it something to settle.
    Had {
        clock: Clock,
        asked: u64,
    },
    /// Ends a delivery, which starts after the one before or with the transaction.
    Delivery(Box<Delivery>),
    Row(Box<Standing>),
    /// When rows of the delivery were last written, where that was before its last commit.
    Times(Vec<RowTimes>),
    /// A follower has set changes to these rows aside, so they are expected to differ.
    Held {
        by: NodeId,
        rows: Vec<RowDigest>,
    },
    /// It has retried or discarded changes. The rows that it still holds follow.
    Released {
        by: NodeId,
        is_retry: bool,
    },
    /// A comparison from that node has found or made these tables equal, as they were before a position here.
    Compared {
        by: NodeId,
        tables: Vec<Oid>,
        before: Lsn,
        is_repair: bool,
        /// Those of them in which it wrote rows.
        rewritten: Vec<Oid>,
    },
    /// Its commands take back earlier ones.
    Undo,
    /// Only in data format 1: its rows in this table were compared before they were written, in all columns but these.
    Table {
        table: Oid,
        unfed: Vec<i16>,
    },
}

/// Names a row by its table's top and its key.
pub type RowDigest = u64;

/// A row with the time of its last write, and of each column that was last written earlier, in microseconds.
pub type RowTimes = (RowDigest, i64, Vec<(i16, i64)>);

/// The net change of consecutive transactions of one node. It stays whole on its way through others.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Delivery {
    pub origin: NodeId,
    /// Its first and last commit there. A settlement that is still at its origin has those of its transaction.
    pub first: Lsn,
    pub last: Lsn,
    /// Of the last commit, in microseconds.
    pub time: i64,
    /// What the origin had by then.
    pub seen: Clock,
    pub purpose: Purpose,
    /// Some of it was set aside on its way.
    pub is_partial: bool,
    /// A digest of what the followers on its way leave out or map.
    pub scope: u64,
    /// It writes a column in which the nodes' differences add up.
    pub has_deltas: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    #[default]
    Work,
    /// It writes nothing, and says what some rows are after all the work in this clock.
    Settlement(Clock),
    /// What had been set aside of these nodes' work, between two commits of each.
    Retry(Vec<(NodeId, Lsn, Lsn)>),
}

/// What decides between writes that have not seen each other.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Precedence,
    Time,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// A change as its origin made it, which stands for whatever the delivery did to the row. It collided in these
    /// columns, or with 0 in whether there is such a row. Without an order the row is right as it was left.
    Collided { order: Option<Order>, columns: Vec<i16> },
    /// The row was inserted before its table got a column with a value for each row, so nodes may have drawn different ones.
    Defaulted,
    /// `there` is the row as a node has settled it.
    Settled,
    /// Only in data format 1: a change that replaces whatever this node has yet to send of the row.
    #[default]
    Owed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Standing {
    /// The top of its partition tree, and the table that holds it if any does.
    pub table: Oid,
    pub leaf: Oid,
    /// The stored columns before the change. If there was no such row, only the key counts.
    pub there: Vec<Option<String>>,
    pub is_there: bool,
    pub here: Option<Vec<Option<String>>>,
    #[serde(default)]
    pub role: Role,
    /// Only in data format 1: the columns that the later commit had yet to win.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub contested: Vec<(i16, i64)>,
}

pub fn image(texts: &[Option<String>], encoding: Encoding) -> Image {
    texts.iter().map(|text| Some(encoding.value(text.as_ref()?))).collect()
}

impl Standing {
    /// Before and after. A settled row counts as inserted or deleted.
    pub fn change(&self, encoding: Encoding) -> (Option<Image>, Option<Image>) {
        let there = image(&self.there, encoding);
        match self.role {
            Role::Settled if self.is_there => (None, Some(there)),
            Role::Settled => (Some(there), None),
            _ => (self.is_there.then_some(there), self.here.as_ref().map(|here| image(here, encoding))),
        }
    }

    /// `places` are those of its table's excluded columns, which no follower writes.
    pub fn withhold(&mut self, places: &[usize]) {
        for image in [&mut self.there].into_iter().chain(&mut self.here) {
            places.iter().filter_map(|at| image.get_mut(*at).map(Option::take)).for_each(drop);
        }
    }

    pub fn is_owed(&self) -> bool {
        self.role == Role::Owed && self.here.as_ref() != self.is_there.then_some(&self.there)
    }
}
