//! Connections to PostgreSQL: settings, TLS, ordinary sessions and the replication stream.

pub mod dump;
mod failure;
mod files;
mod pooler;
mod replication;
mod run_as;
mod session;
mod settings;
mod tls;
mod transport;

pub use replication::{Replication, StreamMessage};
pub use run_as::{Code, RunAs, TableCode, require_harmless_keys, with_pinned_path};
pub use session::{Copying, Params, Session, runtime};
pub use settings::{Settings, without_password};
pub use tls::crypto_provider;

pub const PIN_SETTINGS: &str = include_str!("../../sql/pin_settings.sql");

/// Puts the database's own search path behind `pg_catalog`, until the transaction ends.
pub const USERS_PATH: &str =
    "select set_config('search_path', concat_ws(', ', 'pg_catalog', nullif(reset_val, ''), 'pg_temp'), true)
from pg_settings where name = 'search_path'";
