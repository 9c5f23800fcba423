//! Looks at the journal and at capture without changing anything.

mod deploys;
mod distinct_rows;
pub mod export;
pub mod history;
mod log;
mod moment;
mod reader;
mod report;
mod summary_filter;
pub mod suspects;
mod timeline;

pub use deploys::Deploy;
pub use log::{Change, TransactionDetail, TransactionSummary};
pub use moment::Moment;
pub use reader::{Freshness, Reader};
pub use report::Report;
pub use timeline::Timeline;
