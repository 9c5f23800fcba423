//! A list of transactions as plans and jobs show it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::model::Xid;

pub const LISTED_XIDS: usize = 100;

/// Transactions that are too many to list in full.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Transactions {
    pub count: u64,
    /// Up to 100.
    pub xids: Vec<Xid>,
}

impl Transactions {
    pub fn of(xids: &roaring::RoaringTreemap) -> Self {
        Self { count: xids.len(), xids: xids.iter().take(LISTED_XIDS).map(Xid).collect() }
    }
}
