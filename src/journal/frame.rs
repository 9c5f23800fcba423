//! The checksummed, compressed blocks that a segment is made of.

use std::cell::RefCell;
use std::io::Write;

use bytes::{Buf, BufMut, Bytes};
use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer, ResetDirective};

use crate::error::{Code, Error, Result};
use crate::model::Rope;

/// Kind, stored length, plain length, checksum of the body, checksum of the header so far.
pub const HEADER: usize = 1 + 8 + 8 + 4 + 4;

/// zstd needs 4 bytes for its largest block, of 128 KiB.
const MOST_COMPRESSION: u64 = 32 << 10;
/// So much of a block is read at a time.
const PIECE: u64 = 2 << 20;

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
    out.extend(header(kind, packed.len() as u64, body.len(), crc32fast::hash(&packed)));
    out.extend(packed);
    Ok(())
}

fn header(kind: Kind, stored: u64, plain: usize, checksum: u32) -> Vec<u8> {
    let mut header = vec![kind as u8];
    header.put_u64_le(stored);
    header.put_u64_le(plain as u64);
    header.put_u32_le(checksum);
    header.put_u32_le(crc32fast::hash(&header));
    header
}

/// Writes a block with large values a piece at a time, and returns where it ends.
pub fn write(kind: Kind, body: Rope, file: &File, offset: u64) -> Result<u64> {
    let plain = body.len();
    let mut end = offset + HEADER as u64;
    let mut checksum = crc32fast::Hasher::new();
    let mut store = |packed: Vec<u8>| {
        checksum.update(&packed);
        end += packed.len() as u64;
        file.write_all_at(&packed, end - packed.len() as u64)
    };
    let mut packer = zstd::Encoder::new(Vec::new(), 1)?;
    for piece in body.pieces(|piece| piece) {
        packer.write_all(&piece?)?;
        store(std::mem::take(packer.get_mut()))?;
    }
    store(packer.finish()?)?;
    file.write_all_at(&header(kind, end - offset - HEADER as u64, plain, checksum.finalize()), offset)?;
    Ok(end)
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

    /// Hands out the compressed body a piece at a time, and then checks it.
    fn each_piece(&self, file: &File, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut piece = vec![0; self.stored.min(PIECE) as usize];
        let mut checksum = crc32fast::Hasher::new();
        for start in (0..self.stored).step_by(PIECE as usize) {
            let piece = &mut piece[..PIECE.min(self.stored - start) as usize];
            read(file, piece, self.offset + HEADER as u64 + start)?;
            checksum.update(piece);
            visit(piece)?;
        }
        if checksum.finalize() == self.checksum { Ok(()) } else { Err(damaged(self.offset)) }
    }

    pub fn check(&self, file: &File) -> Result<()> {
        self.each_piece(file, |_| Ok(()))
    }

    pub fn body(&self, file: &File) -> Result<Bytes> {
        thread_local!(static UNPACKER: RefCell<DCtx<'static>> = RefCell::default());
        // Rubbish can pass the header's checksum, and must not decide how much we allocate.
        if self.plain > 16 << 20 && (self.end() > file.metadata()?.len() || self.plain / MOST_COMPRESSION > self.stored)
        {
            return Err(damaged(self.offset));
        }
        let mut plain = Vec::with_capacity(self.plain as usize + 1);
        UNPACKER.with_borrow_mut(|unpacker| {
            unpacker.reset(ResetDirective::SessionOnly).map_err(|_| damaged(self.offset))?;
            let mut output = OutBuffer::around(&mut plain);
            self.each_piece(file, |piece| {
                let mut input = InBuffer::around(piece);
                while input.pos() < piece.len() {
                    if unpacker.decompress_stream(&mut output, &mut input).is_err() || output.pos() as u64 > self.plain
                    {
                        return Err(damaged(self.offset));
                    }
                }
                Ok(())
            })
        })?;
        if plain.len() as u64 == self.plain { Ok(plain.into()) } else { Err(damaged(self.offset)) }
    }
}
