//! Looks at the journal and at capture without changing anything.

mod log;
mod status;

pub use log::{Change, Freshness, Reader, TransactionDetail, TransactionSummary};
pub use status::{Status, status};
