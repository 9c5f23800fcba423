//! Keeps walback off connection poolers.
//!
//! A pooler hands a server connection on to its next client with whatever we have SET on it, so `search_path` or
//! `session_replication_role` would reach the application. The check must therefore come before the first statement.
//! A pooler gives itself away by making up the process id for cancel requests.

use super::settings::Endpoint;
use super::wire::Wire;
use crate::error::{Code, Error, Result};

/// `process` is the id that came with the login.
pub async fn refuse(wire: &mut Wire, endpoint: &Endpoint, process: i32) -> Result<()> {
    let is_trusted = std::env::var_os("WALBACK_TRUST_PROXY").is_some_and(|value| value == "1");
    if is_trusted || wire.query("select pg_catalog.pg_backend_pid()").await? == Some(process.to_string()) {
        return Ok(());
    }
    Err(Error::failed(Code::Pooler, format!("{endpoint} is a connection pooler"))
        .detail("walback's session settings could reach the application's connections through it")
        .hint("connect to PostgreSQL itself; for a proxy that never shares a connection, set WALBACK_TRUST_PROXY=1"))
}
