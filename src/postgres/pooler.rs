//! Keeps walback off connection poolers.
//!
//! A pooler hands a server connection on to its next client with whatever we have SET on it, so `search_path` or
//! `session_replication_role` would reach the application. The check must therefore come before the first statement.
//! A pooler gives itself away by making up the process id for cancel requests.

use std::collections::BTreeSet;
use std::sync::Mutex;

use super::settings::Endpoint;
use super::{Replication, Settings};
use crate::error::{Code, Error, Result};

/// Asks each address until it has once been found direct.
pub async fn refuse(settings: &Settings, endpoint: &Endpoint) -> Result<()> {
    static DIRECT: Mutex<BTreeSet<(String, Option<String>, u16)>> = Mutex::new(BTreeSet::new());
    let place = (endpoint.host.clone(), endpoint.address.clone(), endpoint.port);
    let is_trusted = std::env::var_os("WALBACK_TRUST_PROXY").is_some_and(|value| value == "1");
    if is_trusted || DIRECT.lock().expect("a check panicked").contains(&place) {
        return Ok(());
    } else if !Replication::is_direct(settings, endpoint).await? {
        return Err(Error::failed(
            Code::Pooler,
            format!("{} port {} is a connection pooler", endpoint.host, endpoint.port),
        )
        .detail("walback's session settings could reach the application's connections through it")
        .hint("connect to PostgreSQL itself; for a proxy that never shares a connection, set WALBACK_TRUST_PROXY=1"));
    }
    DIRECT.lock().expect("a check panicked").insert(place);
    Ok(())
}
