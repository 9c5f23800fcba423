//! Watches the source for two things that the stream does not tell.
//!
//! Whether `synchronous_standby_names` fits us. While it does, the stream confirms nothing, since the server would take
//! that for a standby's word and let commits return. The slot is then moved on between connections.
//!
//! Whether the `walback` schema has been made anew, as `pg_restore --clean` does. Its notes then have another signature.

use std::sync::{Mutex, MutexGuard};

use crate::error::Result;
use crate::model::{Lsn, Oid};
use crate::postgres::Session;

#[derive(Clone, Copy, Default)]
pub struct Sighting {
    /// The journal had come this far before a look that found us not to count as a standby.
    pub confirmable: Lsn,
    pub counts_as_standby: bool,
    /// The OID of `walback.secret`, which can be read while that is locked.
    pub secret: Option<Oid>,
}

#[derive(Default)]
pub struct Lookout {
    last: Mutex<Sighting>,
    pub has_looked: tokio::sync::Notify,
}

impl Lookout {
    pub fn last(&self) -> MutexGuard<'_, Sighting> {
        self.last.lock().expect("the lookout panicked")
    }

    /// `position` is how far the journal had come before this call.
    pub fn look(&self, session: &Session, application: &str, position: Lsn) -> Result<()> {
        let row = session
            .row("select current_setting('synchronous_standby_names'), to_regclass('walback.secret')::oid", &[])?;
        let counts_as_standby = names_us(row.get(0), application);
        let confirmable = if counts_as_standby { Lsn(0) } else { position };
        *self.last() = Sighting { confirmable, counts_as_standby, secret: row.get(1) };
        self.has_looked.notify_one();
        Ok(())
    }
}

/// It errs towards yes, which costs only a new connection now and then.
fn names_us(standby_names: &str, application: &str) -> bool {
    let application: String = application.chars().take_while(char::is_ascii_alphanumeric).take(63).collect();
    !standby_names.is_empty()
        && (standby_names.contains('*') || standby_names.to_lowercase().contains(&application.to_lowercase()))
}

#[test]
fn a_wildcard_or_our_name_fits_us() {
    let cases = [("", false), ("FIRST 1 (a, b)", false), ("*", true), ("ANY 2 (a, *)", true), ("a, \"WalBack\"", true)];
    for (setting, fits) in cases {
        assert_eq!(names_us(setting, "walback"), fits, "{setting}");
    }
}
