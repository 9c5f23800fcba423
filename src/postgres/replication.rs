//! The replication connection, which tokio-postgres does not offer.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::backend::{ErrorResponseBody, Message};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::config::SslMode as Attempt;

use super::failure::{self, unreachable};
use super::settings::{ChannelBinding, Endpoint, Settings};
use super::transport::{self, Socket};
use super::{PIN_SETTINGS, Session};
use crate::error::{Code, Error, Result};
use crate::model::Lsn;
use crate::model::sql::{Fragment, quote, sql};

const READ_SIZE: usize = 256 * 1024;

pub enum StreamMessage {
    Data(Bytes),
    Notice(String),
    /// The server has sent every transaction that committed before `sent`.
    Keepalive {
        sent: Lsn,
        reply: bool,
    },
}

pub struct Replication {
    socket: Socket,
    input: BytesMut,
    /// The process id that the server gave for cancel requests.
    process: Option<i32>,
}

fn broken(why: impl ToString) -> Error {
    unreachable(format!("the connection broke: {}", why.to_string()))
}

fn server_error(body: &ErrorResponseBody) -> Error {
    let field = |tag: u8| {
        let found = body.fields().find(|field| Ok(field.type_() == tag)).ok().flatten();
        found.map(|field| String::from_utf8_lossy(field.value_bytes()).into_owned())
    };
    let state = field(b'C').unwrap_or_default();
    let message = field(b'M').unwrap_or_default();
    failure::from_server(&state, &message, field(b'D').as_deref(), field(b'H').as_deref())
}

impl Replication {
    /// Connects to the same host as `beside`, with the same output settings.
    pub async fn connect(settings: &Settings, beside: &Session) -> Result<Self> {
        let endpoint = beside.endpoint();
        transport::connect(settings, endpoint, async |socket, tls, attempt| {
            let mut connection = Self::open(settings, endpoint, (socket, tls, attempt), true).await?;
            connection.run(PIN_SETTINGS).await.map(|()| connection)
        })
        .await
    }

    /// Whether the process that runs statements is the one that answered the login. It uses an ordinary connection.
    pub(super) async fn is_direct(settings: &Settings, endpoint: &Endpoint) -> Result<bool> {
        transport::connect(settings, endpoint, async |socket, tls, attempt| {
            let mut connection = Self::open(settings, endpoint, (socket, tls, attempt), false).await?;
            let sql = sql!("select where pg_catalog.pg_backend_pid() = {}", connection.process.unwrap_or_default());
            connection.send(|out| frontend::query(&sql, out)).await?;
            let mut is_direct = false;
            loop {
                match connection.frame().await?[0] {
                    b'D' => is_direct = true,
                    b'Z' => break,
                    _ => {}
                }
            }
            connection
                .send(|out| {
                    frontend::terminate(out);
                    Ok(())
                })
                .await
                .map(|()| is_direct)
        })
        .await
    }

    async fn open(
        settings: &Settings,
        endpoint: &Endpoint,
        (socket, tls, attempt): (Socket, rustls::ClientConfig, Attempt),
        replicates: bool,
    ) -> Result<Self> {
        let (socket, binding) = secure(socket, tls, &endpoint.host, attempt).await?;
        let mut connection = Self { socket, input: BytesMut::new(), process: None };
        connection.log_in(settings, endpoint, binding, replicates).await.map(|()| connection)
    }

    async fn log_in(
        &mut self,
        settings: &Settings,
        endpoint: &Endpoint,
        binding: Option<Vec<u8>>,
        replicates: bool,
    ) -> Result<()> {
        let mut parameters = vec![
            ("user", settings.user.as_str()),
            ("database", &settings.database),
            ("application_name", &settings.application),
            ("client_encoding", "UTF8"),
        ];
        parameters.extend(replicates.then_some(("replication", "database")));
        parameters.extend(settings.options.as_deref().map(|options| ("options", options)));
        self.send(|out| frontend::startup_message(parameters, out)).await?;

        let password = || endpoint.password.as_deref().map(str::as_bytes).ok_or_else(failure::password_missing);
        let request = self.message().await?;
        let binding = if settings.channel_binding != ChannelBinding::Disable { binding } else { None };
        let offers_binding = matches!(&request, Message::AuthenticationSasl(body)
            if body.mechanisms().any(|mechanism| Ok(mechanism == sasl::SCRAM_SHA_256_PLUS)).unwrap_or(false));
        if settings.channel_binding == ChannelBinding::Require && !(offers_binding && binding.is_some()) {
            return Err(Error::failed(Code::LoginRefused, "channel_binding=require, but the server does not offer it"));
        }
        match request {
            Message::AuthenticationOk => {}
            Message::AuthenticationCleartextPassword => {
                let password = password()?;
                self.send(|out| frontend::password_message(password, out)).await?;
            }
            Message::AuthenticationMd5Password(body) => {
                let hash = md5_hash(settings.user.as_bytes(), password()?, body.salt());
                self.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            Message::AuthenticationSasl(_) => {
                let (mechanism, binding) = match binding {
                    Some(hash) if offers_binding => {
                        (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
                    }
                    Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                    None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                };
                self.scram(mechanism, sasl::ScramSha256::new(password()?, binding)).await?;
            }
            _ => {
                return Err(Error::failed(Code::LoginRefused, "the server asks for an unsupported kind of login")
                    .hint("allow scram-sha-256, md5, password, cert or peer for this role in pg_hba.conf"));
            }
        }
        self.until_ready().await
    }

    async fn scram(&mut self, mechanism: &str, mut scram: sasl::ScramSha256) -> Result<()> {
        self.send(|out| frontend::sasl_initial_response(mechanism, scram.message(), out)).await?;
        let Message::AuthenticationSaslContinue(body) = self.message().await? else { return Err(broken("bad SCRAM")) };
        scram.update(body.data()).map_err(broken)?;
        self.send(|out| frontend::sasl_response(scram.message(), out)).await?;
        let Message::AuthenticationSaslFinal(body) = self.message().await? else { return Err(broken("bad SCRAM")) };
        scram.finish(body.data()).map_err(broken)
    }

    pub async fn run(&mut self, sql: &str) -> Result<()> {
        self.send(|out| frontend::query(sql, out)).await?;
        self.until_ready().await
    }

    /// The history file of a timeline. Unlike `pg_read_file`, this needs only the right to replicate.
    pub async fn timeline_history(&mut self, timeline: u32) -> Result<String> {
        self.send(|out| frontend::query(&format!("TIMELINE_HISTORY {timeline}"), out)).await?;
        loop {
            if let Message::DataRow(row) = self.message().await? {
                let content = row.ranges().last().map_err(broken)?.flatten().unwrap_or_default();
                let content = String::from_utf8_lossy(&row.buffer()[content]).into_owned();
                return self.until_ready().await.map(|()| content);
            }
        }
    }

    /// Starts to stream the transactions that commit at `from` or later.
    pub async fn start(&mut self, slot: &str, from: Lsn, options: impl Fragment) -> Result<()> {
        let command = sql!("START_REPLICATION SLOT {} LOGICAL {from} ({options})", quote(slot), from, options);
        self.send(|out| frontend::query(&command, out)).await?;
        // `Message::parse` does not know CopyBothResponse.
        while self.frame().await?[0] != b'W' {}
        Ok(())
    }

    /// Safe to cancel: nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<StreamMessage> {
        loop {
            match self.buffered()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            }
        }
    }

    /// The next message, if it has arrived already.
    pub fn buffered(&mut self) -> Result<Option<StreamMessage>> {
        while let Some(mut frame) = self.split_frame()? {
            return Ok(Some(match (frame[0], frame.get(5)) {
                (b'd', Some(b'w')) if frame.len() > 30 => StreamMessage::Data(frame.split_off(30).freeze()),
                (b'd', Some(b'k')) if frame.len() == 23 => {
                    StreamMessage::Keepalive { sent: Lsn((&frame[6..]).get_u64()), reply: frame[22] == 1 }
                }
                (b'N', _) => {
                    let text = frame[5..].split(|byte| *byte == 0).find_map(|field| field.strip_prefix(b"M"));
                    StreamMessage::Notice(String::from_utf8_lossy(text.unwrap_or_default()).into_owned())
                }
                (b'S', _) => continue,
                (b'c' | b'C', _) => return Err(broken("the server is shutting down")),
                (tag, _) => return Err(broken(format!("unexpected message {:?}", char::from(tag)))),
            }));
        }
        Ok(None)
    }

    /// Lets the server discard the WAL before `upto`. With `ping`, asks it for a keepalive.
    pub async fn acknowledge(&mut self, upto: Lsn, ping: bool) -> Result<()> {
        let mut update = BytesMut::from(&b"r"[..]);
        (0..3).for_each(|_| update.put_u64(upto.0));
        update.put_i64(chrono::Utc::now().timestamp_micros() - crate::model::time::POSTGRES_EPOCH);
        update.put_u8(ping.into());
        self.send(|out| frontend::CopyData::new(update).map(|data| data.write(out))).await
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut out = BytesMut::new();
        write(&mut out).map_err(broken)?;
        self.socket.write_all(&out).await.map_err(broken)?;
        self.socket.flush().await.map_err(broken)
    }

    /// One whole message with its header. An ErrorResponse becomes the error.
    fn split_frame(&mut self) -> Result<Option<BytesMut>> {
        let mut frame = match self.input.get(1..5).map(|mut length| length.get_u32() as usize + 1) {
            Some(..5) => return Err(broken("a message has an impossible length")),
            Some(length) if self.input.len() >= length => self.input.split_to(length),
            _ => return Ok(None),
        };
        if frame[0] != b'E' {
            return Ok(Some(frame));
        }
        match Message::parse(&mut frame) {
            Ok(Some(Message::ErrorResponse(body))) => Err(server_error(&body)),
            _ => Err(broken("an error message cannot be read")),
        }
    }

    async fn fill(&mut self) -> Result<()> {
        if self.input.capacity() - self.input.len() < 4096 {
            self.input.reserve(READ_SIZE);
        }
        match self.socket.read_buf(&mut self.input).await.map_err(broken)? {
            0 => Err(broken("the server closed it")),
            _ => Ok(()),
        }
    }

    async fn frame(&mut self) -> Result<BytesMut> {
        loop {
            match self.split_frame()? {
                Some(frame) => return Ok(frame),
                None => self.fill().await?,
            }
        }
    }

    async fn message(&mut self) -> Result<Message> {
        Message::parse(&mut self.frame().await?).map_err(broken)?.ok_or_else(|| broken("a message was cut short"))
    }

    pub async fn until_ready(&mut self) -> Result<()> {
        loop {
            match &self.frame().await?[..] {
                [b'K', _, _, _, _, key @ ..] => self.process = key.first_chunk().copied().map(i32::from_be_bytes),
                [b'Z', ..] => return Ok(()),
                _ => {}
            }
        }
    }
}

/// Negotiates TLS. Also returns the hash of the server's certificate, for channel binding.
async fn secure(
    mut socket: Socket,
    tls: rustls::ClientConfig,
    host: &str,
    attempt: Attempt,
) -> Result<(Socket, Option<Vec<u8>>)> {
    if attempt == Attempt::Disable {
        return Ok((socket, None));
    }
    let mut request = BytesMut::new();
    frontend::ssl_request(&mut request);
    socket.write_all(&request).await.map_err(broken)?;
    match socket.read_u8().await.map_err(broken)? {
        b'S' => {
            let name = host.to_owned().try_into().map_err(broken)?;
            let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(tls));
            let stream = connector.connect(name, socket).await.map_err(broken)?;
            let binding =
                stream.get_ref().1.peer_certificates().and_then(|chain| super::tls::end_point_hash(chain.first()?));
            Ok((Box::new(stream), binding))
        }
        _ if attempt == Attempt::Prefer => Ok((socket, None)),
        _ => Err(broken("the server does not offer TLS")),
    }
}
