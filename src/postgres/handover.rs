//! Gives tokio-postgres a connection that has logged in already. Its own login cannot honour all of libpq's settings.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Chain, ReadBuf};

use super::wire::{LONGEST_MESSAGE, Socket, Wire, length_of};

/// AuthenticationOk and ReadyForQuery.
const WELCOME: &[u8] = b"R\0\0\0\x08\0\0\0\0Z\0\0\0\x05I";

pub struct Handover {
    stream: Chain<io::Cursor<Vec<u8>>, Socket>,
    /// The startup message, which goes nowhere, has been written.
    is_started: bool,
    /// What has been read of the next message's header, and what has yet to be of the last one's body.
    header: Vec<u8>,
    body: usize,
    /// A message was too long to hold, and has ended the connection.
    pub has_overflowed: Arc<AtomicBool>,
}

impl Handover {
    pub fn new(wire: Wire) -> Self {
        let stream = io::Cursor::new([WELCOME, &wire.input].concat()).chain(wire.socket);
        Self { stream, is_started: false, header: Vec::new(), body: 0, has_overflowed: Arc::default() }
    }

    fn socket(&mut self) -> Pin<&mut Socket> {
        Pin::new(self.stream.get_mut().1)
    }

    fn measure(&mut self, mut read: &[u8]) -> io::Result<()> {
        while read.len() > self.body {
            let (header, rest) = read[self.body..].split_at((5 - self.header.len()).min(read.len() - self.body));
            self.header.extend_from_slice(header);
            read = rest;
            self.body = 0;
            if let Some(length) = length_of(&self.header) {
                self.header.clear();
                self.body = length.saturating_sub(5);
                if length > LONGEST_MESSAGE {
                    self.has_overflowed.store(true, Relaxed);
                    return Err(io::ErrorKind::OutOfMemory.into());
                }
            }
        }
        self.body -= read.len();
        Ok(())
    }
}

impl AsyncRead for Handover {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        let known = into.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(context, into))?;
        Poll::Ready(self.measure(&into.filled()[known..]))
    }
}

impl AsyncWrite for Handover {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !std::mem::replace(&mut self.is_started, true) {
            return Poll::Ready(Ok(bytes.len()));
        }
        self.socket().poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        self.socket().poll_shutdown(context)
    }
}

#[test]
fn a_message_that_is_too_long_is_found_however_the_bytes_arrive() {
    let stream = [WELCOME, b"d\0\0\0\x07abc", b"d\x7f\0\0\0"].concat();
    for size in 1..stream.len() {
        let mut handover = Handover::new(Wire::new(Box::new(tokio::io::duplex(1).0)));
        let failed = stream.chunks(size).position(|read| handover.measure(read).is_err());
        assert_eq!(failed, Some((stream.len() - 1) / size), "{size}");
    }
}
