//! The checksummed, compressed blocks that a segment is made of.

use std::cell::RefCell;

use bytes::{Buf, BufMut, Bytes};
use fs_err::File;
use fs_err::os::unix::fs::FileExt;

use crate::error::{Code, Error, Result};

/// Kind, stored length, plain length, checksum of the body, checksum of the header so far.
pub const HEADER: usize = 1 + 8 + 8 + 4 + 4;

/// zstd needs 4 bytes for its largest block, of 128 KiB.
const MOST_COMPRESSION: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Start = 1,
    Rows = 2,
    Commits = 3,
    Summary = 4,
}

pub struct Frame {
    pub kind: Kind,
    pub offset: u64,
    stored: u64,
    pub plain: u64,
    checksum: u32,
}

pub fn damaged(offset: u64) -> Error {
    Error::failed(Code::JournalDamaged, "the journal is damaged")
        .detail(format!("the block at byte {offset} of a segment file fails its checksum"))
        .hint("try again: from now on it is a gap, and `walback verify` finds any other")
}

pub fn is_damage(error: &Error) -> bool {
    error.is(Code::JournalDamaged)
}

/// `None` where the bytes are damaged. A failing disk stays an error: dropping data is no answer to that.
pub fn sound<T>(read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if is_damage(&error) => Ok(None),
        read => read.map(Some),
    }
}

pub fn encode(kind: Kind, body: &[u8], out: &mut Vec<u8>) -> Result<()> {
    thread_local!(static PACKER: RefCell<zstd::bulk::Compressor<'static>> = RefCell::default());
    let packed =
        PACKER.with_borrow_mut(|packer| packer.set_compression_level(1).and_then(|()| packer.compress(body)))?;
    let start = out.len();
    out.put_u8(kind as u8);
    out.put_u64_le(packed.len() as u64);
    out.put_u64_le(body.len() as u64);
    out.put_u32_le(crc32fast::hash(&packed));
    out.put_u32_le(crc32fast::hash(&out[start..]));
    out.extend(packed);
    Ok(())
}

fn read(file: &File, buffer: &mut [u8], offset: u64) -> Result<()> {
    file.read_exact_at(buffer, offset)
        .map_err(|why| if why.kind() == std::io::ErrorKind::UnexpectedEof { damaged(offset) } else { why.into() })
}

impl Frame {
    pub fn at(file: &File, offset: u64) -> Result<Self> {
        let mut header = [0; HEADER];
        read(file, &mut header, offset)?;
        let (mut fields, mut checksum) = header.split_at(HEADER - 4);
        let sound = crc32fast::hash(fields) == checksum.get_u32_le();
        let tag = fields.get_u8();
        let kind = [Kind::Start, Kind::Rows, Kind::Commits, Kind::Summary].into_iter().find(|kind| *kind as u8 == tag);
        let kind = match kind {
            Some(kind) if sound => kind,
            _ => return Err(damaged(offset)),
        };
        Ok(Self {
            kind,
            offset,
            stored: fields.get_u64_le(),
            plain: fields.get_u64_le(),
            checksum: fields.get_u32_le(),
        })
    }

    pub fn end(&self) -> u64 {
        (self.offset + HEADER as u64).saturating_add(self.stored)
    }

    /// The compressed body, checked.
    pub fn stored(&self, file: &File) -> Result<Vec<u8>> {
        // Rubbish can pass the header's checksum, and must not decide how much we allocate.
        let is_large = self.stored.max(self.plain) > 16 << 20;
        if is_large && (self.end() > file.metadata()?.len() || self.plain / MOST_COMPRESSION > self.stored) {
            return Err(damaged(self.offset));
        }
        let mut packed = vec![0; self.stored as usize];
        read(file, &mut packed, self.offset + HEADER as u64)?;
        if crc32fast::hash(&packed) == self.checksum { Ok(packed) } else { Err(damaged(self.offset)) }
    }

    pub fn body(&self, file: &File) -> Result<Bytes> {
        thread_local!(static UNPACKER: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default());
        let packed = self.stored(file)?;
        let plain = UNPACKER.with_borrow_mut(|unpacker| unpacker.decompress(&packed, self.plain as usize));
        plain.map(Bytes::from).map_err(|_| damaged(self.offset))
    }
}
