//! `walback serve`: opens the data directory, starts capture and listens until it is told to stop.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::capture::{Capture, Server};
use crate::error::{Error, Kind, Result};
use crate::journal::{DataDir, Journal, write_atomically};
use crate::postgres::{Session, Settings, runtime};
use crate::recover::Recovery;

/// Where the CLI finds the token and the address, if it is not told.
pub const TOKEN_FILE: &str = "token";
pub const URL_FILE: &str = "url";

pub fn serve(
    settings: Settings,
    dir: &DataDir,
    listen: &str,
    token: Option<String>,
    copy_rate: u64,
    named_targets: BTreeMap<String, String>,
) -> Result<()> {
    let identity = dir.identity()?.ok_or_else(|| {
        Error::failed("not_initialised", format!("{} holds no journal", dir.path().display()))
            .hint("run `walback init` with this --data-dir first, or add --init")
    })?;
    let _lock = dir.lock()?;
    // The journal is worth serving while the source is down, fenced or dropped, but a mistake in the settings should stop us now.
    match Session::connect(&settings).and_then(|session| Server::read(&session)) {
        Ok(server) => server.require_owner_of(&identity, dir).and_then(|()| server.require_suitable())?,
        Err(error)
            if error.kind == Kind::Unavailable
                || (error.is_state("3D000") || error.is_state("55000")) && settings.database == identity.database => {}
        Err(error) => return Err(error),
    }
    let token = token.map_or_else(|| stored_token(dir), Ok)?;
    let listener = runtime().block_on(TcpListener::bind(listen)).map_err(|why| {
        Error::failed("cannot_listen", format!("cannot listen on {listen}"))
            .detail(why.to_string())
            .hint("choose another HOST:PORT with --listen")
    })?;
    let mut address = listener.local_addr()?;
    if !address.ip().is_loopback() {
        tracing::warn!("{address} is not a loopback address: the token and row data travel unencrypted");
    }
    if address.ip().is_unspecified() {
        address = SocketAddr::from((Ipv4Addr::LOCALHOST, address.port()));
    }
    write_atomically(&dir.path().join(URL_FILE), format!("http://{address}\n").as_bytes())?;

    let (journal, writer) = Journal::open(dir, identity)?;
    let (capture, thread) = Capture::start(settings, dir.clone(), journal, writer);
    capture.look_after(copy_rate);
    let router = super::router(Recovery::open(dir, capture.clone(), named_targets)?, token);
    tracing::info!("listening on http://{address}, which is also the web console");
    runtime().block_on(async {
        let mut capturing = tokio::task::spawn_blocking(move || thread.join());
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::select! {
            served = axum::serve(listener, router).into_future() => served?,
            _ = &mut capturing => return Err(Error::failed("internal", "capture stopped on a fault in walback").hint("start `serve` again")),
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        // Jobs need no farewell: they are taken up at the next start, as after a crash.
        capture.stop();
        _ = tokio::time::timeout(std::time::Duration::from_secs(5), capturing).await;
        Ok(())
    })
}

fn stored_token(dir: &DataDir) -> Result<String> {
    let path = dir.path().join(TOKEN_FILE);
    if let Some(token) =
        std::fs::read_to_string(&path).ok().map(|text| text.trim().to_owned()).filter(|token| !token.is_empty())
    {
        return Ok(token);
    }
    let token = hex::encode(rand::random::<[u8; 32]>());
    write_atomically(&path, token.as_bytes()).map(|()| token)
}
