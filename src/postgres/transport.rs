//! Opens the socket for either kind of connection, and tries with and without TLS as `sslmode` says.

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_postgres::config::SslMode as Attempt;

use super::failure::unreachable;
use super::settings::{Endpoint, Settings, SslMode};
use super::tls;
use crate::error::{Error, Kind, Result};

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

pub type Socket = Box<dyn Io>;

async fn open(endpoint: &Endpoint) -> std::io::Result<Socket> {
    if endpoint.is_socket() {
        return Ok(Box::new(UnixStream::connect(format!("{}/.s.PGSQL.{}", endpoint.host, endpoint.port)).await?));
    }
    let stream = TcpStream::connect((endpoint.address.as_deref().unwrap_or(&endpoint.host), endpoint.port)).await?;
    stream.set_nodelay(true)?;
    let probes = socket2::TcpKeepalive::new().with_time(std::time::Duration::from_secs(30));
    socket2::SockRef::from(&stream).set_tcp_keepalive(&probes.with_interval(std::time::Duration::from_secs(5)))?;
    Ok(Box::new(stream))
}

/// Runs `log_in` on a new socket for each attempt that the mode allows, until one succeeds.
pub async fn connect<T>(
    settings: &Settings,
    endpoint: &Endpoint,
    log_in: impl AsyncFn(Socket, rustls::ClientConfig, Attempt) -> Result<T>,
) -> Result<T> {
    let attempts: &[Attempt] = match settings.ssl_mode {
        _ if endpoint.is_socket() => &[Attempt::Disable],
        SslMode::Disable => &[Attempt::Disable],
        SslMode::Allow => &[Attempt::Disable, Attempt::Require],
        SslMode::Prefer => &[Attempt::Prefer, Attempt::Disable],
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => &[Attempt::Require],
    };
    let place = format!("{} port {}", endpoint.host, endpoint.port);
    let tls = tls::config(settings)?;
    let mut failure: Option<Error> = None;
    let attempt_all = async {
        for attempt in attempts {
            let socket = open(endpoint).await.map_err(|why| unreachable(format!("{place}: {why}")))?;
            match log_in(socket, tls.clone(), *attempt).await {
                Ok(connected) => return Ok(connected),
                // Only a refusal by pg_hba.conf or a failed handshake can go differently the other way.
                Err(error) if error.is_state("28000") || error.kind == Kind::Unavailable => {
                    failure.get_or_insert(error)
                }
                Err(error) => return Err(error),
            };
        }
        Err(failure.take().expect("every mode has an attempt"))
    };
    let timed_out = || unreachable(format!("{place} gave no answer in {} s", settings.timeout.as_secs()));
    tokio::time::timeout(settings.timeout, attempt_all).await.unwrap_or_else(|_| Err(timed_out()))
}
