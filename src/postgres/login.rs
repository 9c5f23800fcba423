//! Logs in, for either kind of connection, and holds the server to what the settings demand.

use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;

use super::failure::{self, broken, insecure};
use super::security::{ChannelBinding, Method, SslMode};
use super::settings::{Endpoint, Settings};
use super::transport::{self, Attempt, Transport};
use super::wire::Wire;
use super::{PIN_SETTINGS, pooler};
use crate::error::{Code, Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Queries,
    Replication,
}

/// Returns a connection that has the settings which all of ours share.
pub async fn connect(settings: &Settings, endpoint: &Endpoint, purpose: Purpose) -> Result<Wire> {
    let attempts: &[Attempt] = match settings.security.ssl_mode {
        _ if endpoint.is_socket() => &[Attempt::Plain],
        SslMode::Disable => &[Attempt::Plain],
        SslMode::Allow => &[Attempt::Plain, Attempt::Tls],
        SslMode::Prefer => &[Attempt::TlsIfOffered, Attempt::Plain],
        SslMode::Require | SslMode::VerifyCa | SslMode::VerifyFull => &[Attempt::Tls],
    };
    let attempt = async |attempt: Attempt| {
        let mut transport = transport::open(&settings.security, endpoint, attempt).await?;
        let process = log_in(&mut transport, settings, endpoint, purpose).await?;
        let mut wire = transport.wire;
        if purpose == Purpose::Queries {
            pooler::refuse(&mut wire, endpoint, process).await?;
        }
        wire.query(PIN_SETTINGS).await.map(|_| wire)
    };
    let connecting = async {
        match (attempt(attempts[0]).await, attempts.get(1)) {
            // Only pg_hba.conf is a reason to try the other way. psql might manage a handshake that has failed here.
            (Err(first), Some(other)) if first.is_state("28000") => {
                attempt(*other).await.map_err(|second| if second.is(Code::WrongPassword) { second } else { first })
            }
            (connected, _) => connected,
        }
    };
    let timed_out = || failure::unreachable(format!("{endpoint} gave no answer in {} s", settings.timeout.as_secs()));
    tokio::time::timeout(settings.timeout, connecting).await.unwrap_or_else(|_| Err(timed_out()))
}

/// Returns the process id that the server gave for cancel requests.
async fn log_in(transport: &mut Transport, settings: &Settings, endpoint: &Endpoint, purpose: Purpose) -> Result<i32> {
    let Transport { wire, binding } = transport;
    let security = &settings.security;
    let mut parameters = vec![
        ("user", settings.user.as_str()),
        ("database", &settings.database),
        ("application_name", &settings.application),
        ("client_encoding", "UTF8"),
    ];
    parameters.extend((purpose == Purpose::Replication).then_some(("replication", "database")));
    parameters.extend(settings.options.as_deref().map(|options| ("options", options)));
    wire.send(|out| frontend::startup_message(parameters, out)).await?;

    let request = wire.message().await?;
    let offers = |mechanism: &str| {
        matches!(&request, Message::AuthenticationSasl(body)
            if body.mechanisms().any(|offered| Ok(offered == mechanism)).unwrap_or(false))
    };
    let method = match &request {
        Message::AuthenticationOk => Method::None,
        Message::AuthenticationCleartextPassword => Method::Password,
        Message::AuthenticationMd5Password(_) => Method::Md5,
        _ if offers(sasl::SCRAM_SHA_256) || offers(sasl::SCRAM_SHA_256_PLUS) => Method::Scram,
        _ => {
            return Err(Error::failed(Code::LoginRefused, "the server asks for an unsupported kind of login")
                .hint("allow scram-sha-256, md5, password, cert or peer for this role in pg_hba.conf"));
        }
    };
    let binding = if security.channel_binding == ChannelBinding::Disable { None } else { binding.take() };
    let binds = binding.is_some() && offers(sasl::SCRAM_SHA_256_PLUS);
    if !security.methods.contains(&method) {
        return Err(insecure(format!("require_auth does not allow the server's kind of login, {method}")));
    } else if security.channel_binding == ChannelBinding::Require && !binds {
        return Err(insecure("channel_binding=require, but the server does not offer it"));
    }

    let password = || endpoint.password.as_deref().map(str::as_bytes).ok_or_else(failure::password_missing);
    match request {
        Message::AuthenticationCleartextPassword => {
            let password = password()?;
            wire.send(|out| frontend::password_message(password, out)).await?;
        }
        Message::AuthenticationMd5Password(body) => {
            let hash = md5_hash(settings.user.as_bytes(), password()?, body.salt());
            wire.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
        }
        Message::AuthenticationSasl(_) => {
            let (mechanism, binding) = match binding {
                Some(hash) if binds => (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash)),
                Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
            };
            scram(wire, mechanism, sasl::ScramSha256::new(password()?, binding)).await?;
        }
        _ => {}
    }
    let mut process = 0;
    loop {
        match wire.message().await? {
            Message::BackendKeyData(body) => process = body.process_id(),
            Message::ReadyForQuery(_) => return Ok(process),
            _ => {}
        }
    }
}

async fn scram(wire: &mut Wire, mechanism: &str, mut scram: sasl::ScramSha256) -> Result<()> {
    wire.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
    let Message::AuthenticationSaslContinue(body) = wire.message().await? else { return Err(broken("bad SCRAM")) };
    scram.update(body.data()).map_err(broken)?;
    wire.send(|out| frontend::sasl_response(scram.message(), out)).await?;
    let Message::AuthenticationSaslFinal(body) = wire.message().await? else { return Err(broken("bad SCRAM")) };
    scram.finish(body.data()).map_err(broken)
}
