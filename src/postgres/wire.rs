//! The messages of PostgreSQL's protocol on one socket.

use bytes::{Buf, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::failure::{self, broken};
use crate::error::{Error, Result};

/// No longer message is held in memory. It has room for the old and the new text of a `bytea` of 50 MiB.
pub const LONGEST_MESSAGE: usize = 208 << 20;
/// So much is kept of a longer one.
const HEAD: usize = 4096;
const READ_SIZE: usize = 256 * 1024;

pub trait Io: AsyncRead + AsyncWrite + Unpin + Send {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send> Io for T {}

pub type Socket = Box<dyn Io>;

pub struct Wire {
    pub socket: Socket,
    pub input: BytesMut,
    /// What has yet to arrive of a message that is too long.
    unwanted: usize,
}

/// With its header, which the bytes must begin with.
pub fn length_of(message: &[u8]) -> Option<usize> {
    message.get(1..5).map(|mut length| length.get_u32() as usize + 1)
}

/// A field of an ErrorResponse or a NoticeResponse.
pub fn field(message: &[u8], tag: u8) -> Option<String> {
    let text = message[5..].split(|byte| *byte == 0).find_map(|field| field.strip_prefix(&[tag]))?;
    Some(String::from_utf8_lossy(text).into_owned())
}

pub fn server_error(message: &[u8]) -> Error {
    let [state, text, detail, hint] = b"CMDH".map(|tag| field(message, tag));
    failure::from_server(&state.unwrap_or_default(), &text.unwrap_or_default(), detail.as_deref(), hint.as_deref())
}

impl Wire {
    pub fn new(socket: Socket) -> Self {
        Self { socket, input: BytesMut::new(), unwanted: 0 }
    }

    pub async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> std::io::Result<()>) -> Result<()> {
        let mut out = BytesMut::new();
        write(&mut out).map_err(broken)?;
        self.socket.write_all(&out).await.map_err(broken)?;
        self.socket.flush().await.map_err(broken)
    }

    /// The next message with its header, if it has arrived, or the start of one that is too long. An ErrorResponse
    /// becomes the error.
    pub fn buffered(&mut self) -> Result<Option<BytesMut>> {
        let dropped = self.unwanted.min(self.input.len());
        self.input.advance(dropped);
        self.unwanted -= dropped;
        let Some(length) = length_of(&self.input) else { return Ok(None) };
        let kept = if length > LONGEST_MESSAGE { HEAD } else { length };
        if length < 5 {
            return Err(broken("a message has an impossible length"));
        } else if self.input.len() < kept {
            self.input.reserve(kept - self.input.len());
            return Ok(None);
        }
        let message = self.input.split_to(kept);
        self.unwanted = length - kept;
        if kept > READ_SIZE {
            // What is left would keep the memory of the message.
            self.input = BytesMut::from(&self.input[..]);
        }
        if message[0] == b'E' { Err(server_error(&message)) } else { Ok(Some(message)) }
    }

    /// Safe to cancel: nothing is lost if the future is dropped.
    pub async fn fill(&mut self) -> Result<()> {
        if self.input.len() < READ_SIZE && self.input.capacity() - self.input.len() < 4096 {
            self.input.reserve(READ_SIZE);
        }
        match self.socket.read_buf(&mut self.input).await.map_err(broken)? {
            0 => Err(broken("the server closed it")),
            _ => Ok(()),
        }
    }

    pub async fn next(&mut self) -> Result<BytesMut> {
        loop {
            match self.buffered()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            }
        }
    }

    pub async fn message(&mut self) -> Result<Message> {
        Message::parse(&mut self.next().await?).map_err(broken)?.ok_or_else(|| broken("a message was cut short"))
    }

    /// Returns the last value of the last row, if there was one.
    pub async fn query(&mut self, sql: &str) -> Result<Option<String>> {
        self.send(|out| frontend::query(sql, out)).await?;
        self.until_ready().await
    }

    pub async fn until_ready(&mut self) -> Result<Option<String>> {
        let mut value = None;
        loop {
            match self.message().await? {
                Message::DataRow(row) => {
                    let range = row.ranges().last().map_err(broken)?.flatten().unwrap_or_default();
                    value = Some(String::from_utf8_lossy(&row.buffer()[range]).into_owned());
                }
                Message::ReadyForQuery(_) => return Ok(value),
                _ => {}
            }
        }
    }
}
