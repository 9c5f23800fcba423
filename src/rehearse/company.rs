//! A rehearsal takes back all that commits while it runs, so it must have the database to itself.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::error::{Code, Error, Result};
use crate::model::{Transaction, words};
use crate::postgres::Session;

/// A session takes a moment to go after its client has.
const GRACE: Duration = Duration::from_secs(2);

fn in_use(evidence: String) -> Error {
    Error::refused(Code::DatabaseInUse, "others are using the database, and a rehearsal would take back their writes")
        .detail(evidence)
        .hint("rehearse on a copy, or close those sessions; if their writes are part of the rehearsal, add --allow-sessions")
}

/// For what committed while none of the rehearsal's commands ran. A client that comes and goes shows only so.
pub fn require_no_writes(transactions: impl Iterator<Item = Result<Arc<Transaction>>>) -> Result<()> {
    for transaction in transactions {
        let transaction = transaction?;
        if transaction.tables().next().is_some() && transaction.mark().is_none() {
            return Err(in_use(format!("transaction {} wrote rows while none of the commands ran", transaction.xid)));
        }
    }
    Ok(())
}

/// The rehearsal's own sessions share an application name.
pub fn require_alone(session: &Session) -> Result<()> {
    let sql = "select format('%s (process %s%s)', usename, pid, ', ' || nullif(application_name, '')) from pg_stat_activity
               where datname = current_database() and backend_type in ('client backend', 'logical replication worker', 'logical replication apply worker')
                 and application_name <> current_setting('application_name') order by pid";
    let started = Instant::now();
    loop {
        let others: Vec<String> = session.column(sql, &[])?;
        if others.is_empty() {
            return Ok(());
        } else if started.elapsed() > GRACE {
            return Err(in_use(format!("connected: {}", words::list(others))));
        }
        session.pause(Duration::from_millis(20))?;
    }
}
