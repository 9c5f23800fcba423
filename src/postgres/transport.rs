//! Opens the socket, and negotiates TLS on it.

use std::sync::Arc;
use std::time::Duration;

use postgres_protocol::message::frontend;
use tokio::io::AsyncReadExt;
use tokio::net::{TcpStream, UnixStream};

use super::failure::{broken, insecure, unreachable};
use super::security::{CertMode, Security};
use super::settings::Endpoint;
use super::tls;
use super::wire::{Socket, Wire};
use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
pub enum Attempt {
    Plain,
    TlsIfOffered,
    Tls,
}

pub struct Transport {
    pub wire: Wire,
    /// The hash of the server's certificate, for channel binding.
    pub binding: Option<Vec<u8>>,
}

async fn socket(security: &Security, endpoint: &Endpoint) -> Result<Socket> {
    let failed = |why: std::io::Error| unreachable(format!("{endpoint}: {why}"));
    if endpoint.is_socket() {
        let path = format!("{}/.s.PGSQL.{}", endpoint.host, endpoint.port);
        let stream = UnixStream::connect(path).await.map_err(failed)?;
        if let Some(wanted) = &security.peer {
            let owner = nix::unistd::User::from_uid(stream.peer_cred().map_err(failed)?.uid().into());
            if owner.ok().flatten().is_none_or(|owner| owner.name != *wanted) {
                return Err(insecure("the server does not run as the user that requirepeer names"));
            }
        }
        return Ok(Box::new(stream));
    }
    let host = endpoint.address.as_deref().unwrap_or(&endpoint.host);
    let stream = TcpStream::connect((host, endpoint.port)).await.map_err(failed)?;
    let probes = socket2::TcpKeepalive::new().with_time(Duration::from_secs(30)).with_interval(Duration::from_secs(5));
    stream
        .set_nodelay(true)
        .and_then(|()| socket2::SockRef::from(&stream).set_tcp_keepalive(&probes))
        .map_err(failed)?;
    Ok(Box::new(stream))
}

async fn offers_tls(wire: &mut Wire) -> Result<bool> {
    let request = |out: &mut _| {
        frontend::ssl_request(out);
        Ok(())
    };
    wire.send(request).await?;
    // No more than that byte is read, since what came with it would not be encrypted.
    match wire.socket.read_u8().await.map_err(broken)? {
        b'S' => Ok(true),
        b'N' => Ok(false),
        _ => Err(broken("the server answered the request for TLS with an error")),
    }
}

pub async fn open(security: &Security, endpoint: &Endpoint, attempt: Attempt) -> Result<Transport> {
    let client = if attempt == Attempt::Plain { None } else { Some(tls::Client::new(security)?) };
    let mut wire = Wire::new(socket(security, endpoint).await?);
    let mut binding = None;
    let mut has_shown_certificate = false;
    if let Some(client) = client {
        if security.is_direct || offers_tls(&mut wire).await? {
            let name = endpoint.host.clone().try_into().map_err(broken)?;
            let connector = tokio_rustls::TlsConnector::from(Arc::new(client.config));
            let stream = connector.connect(name, wire.socket).await.map_err(|why| {
                unreachable(format!("the TLS handshake failed: {why}")).hint(
                    "check the server's certificate, sslrootcert and the protocol versions; only sslmode=disable connects without TLS to a server that offers it",
                )
            })?;
            let session = stream.get_ref().1;
            if security.is_direct && session.alpn_protocol().is_none() {
                return Err(insecure("sslnegotiation=direct, but the server did not say that it speaks PostgreSQL"));
            }
            binding = session.peer_certificates().and_then(|chain| tls::end_point_hash(chain.first()?));
            has_shown_certificate = client.certificate.was_shown();
            wire = Wire::new(Box::new(stream));
        } else if attempt == Attempt::Tls {
            return Err(broken("the server does not offer TLS"));
        }
    }
    if security.cert_mode == CertMode::Require && !has_shown_certificate {
        return Err(insecure("sslcertmode=require, but the server asked for no certificate, or there is none to show"));
    }
    Ok(Transport { wire, binding })
}
