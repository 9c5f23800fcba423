//! Looks at the journal and at capture without changing anything.

mod distinct_rows;
pub mod export;
pub mod history;
mod log;
mod reader;
mod report;
mod summary_filter;
pub mod suspects;
mod timeline;

pub use log::{Change, TransactionDetail, TransactionSummary};
pub use reader::{Freshness, Reader};
pub use report::Report;
pub use timeline::Timeline;
