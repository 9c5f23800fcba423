//! Bytes that are being put together, among which large values stand without being copied.

use std::io;

use bytes::Bytes;

use super::Text;

#[derive(Default)]
pub struct Rope {
    pub bytes: Vec<u8>,
    /// Each with its place in `bytes`.
    large: Vec<(usize, Text)>,
}

impl Rope {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { bytes: Vec::with_capacity(bytes), large: Vec::new() }
    }

    #[inline]
    pub fn push(&mut self, text: &Text) {
        if text.is_large() {
            self.large.push((self.bytes.len(), text.clone()))
        } else {
            self.bytes.extend_from_slice(text)
        }
    }

    pub fn len(&self) -> usize {
        self.bytes.len() + self.large.iter().map(|(_, text)| text.len()).sum::<usize>()
    }

    pub fn has_large(&self) -> bool {
        !self.large.is_empty()
    }

    /// All of it in order. The pieces of the large values go through `escape`.
    pub fn pieces(self, escape: fn(Bytes) -> Bytes) -> impl Iterator<Item = io::Result<Bytes>> + Send {
        let bytes = Bytes::from(self.bytes);
        let rest = bytes.slice(self.large.last().map_or(0, |(at, _)| *at)..);
        let mut from = 0;
        let large = self.large.into_iter().flat_map(move |(at, text)| {
            let before = bytes.slice(std::mem::replace(&mut from, at)..at);
            [Ok(before)].into_iter().chain(text.pieces().map(move |piece| piece.map(escape)))
        });
        large.chain([Ok(rest)])
    }
}
