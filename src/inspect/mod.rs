//! Looks at the journal and at capture without changing anything.

mod doctor;
pub mod export;
mod history;
mod log;
mod reader;
mod report;
mod sieve;
mod status;
mod suspects;
mod timeline;

pub use doctor::Diagnosis;
pub use history::{RowHistory, RowRequest};
pub use log::{Change, TransactionDetail, TransactionSummary};
pub use reader::{Freshness, Reader};
pub use report::Report;
pub use status::{Status, status};
pub use suspects::Suspect;
pub use timeline::Timeline;
