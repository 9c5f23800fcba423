//! A rehearsal takes back all that commits while it runs, so it must have the database to itself.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::model::words;
use crate::postgres::Session;

/// A session takes a moment to go after its client has.
const GRACE: Duration = Duration::from_secs(2);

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
            return Err(Error::refused("database_in_use", "others are using the database, and a rehearsal would take back their writes")
                .detail(format!("connected: {}", words::list(others)))
                .hint("rehearse on a copy, or close those sessions; if their writes are part of the rehearsal, add --allow-sessions"));
        }
        session.pause(Duration::from_millis(20))?;
    }
}
