//! The blocks that a segment is made of: compressed, then perhaps encrypted, then checksummed.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, Read, Write};

use bytes::{Buf, BufMut, Bytes};
use fs_err::File;
use fs_err::os::unix::fs::FileExt;
use zstd::zstd_safe::{DCtx, InBuffer, OutBuffer, ResetDirective};

use crate::error::{Code, Error, Result};
use crate::model::Rope;
use crate::vault;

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
    Keys = 5,
}

impl Kind {
    pub fn of(tag: u8) -> Option<Self> {
        [Self::Start, Self::Rows, Self::Commits, Self::Summary, Self::Keys].into_iter().find(|kind| *kind as u8 == tag)
    }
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
    let packed = vault::seal(packed)?;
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

/// The stored body of a block, as it is read or written.
struct Body<'a> {
    file: &'a File,
    /// What is left to read. A write goes to its start.
    bytes: std::ops::Range<u64>,
    checksum: crc32fast::Hasher,
}

impl Read for Body<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = into.len().min((self.bytes.end - self.bytes.start) as usize);
        read(self.file, &mut into[..length], self.bytes.start).map_err(io::Error::other)?;
        self.checksum.update(&into[..length]);
        self.bytes.start += length as u64;
        Ok(length)
    }
}

impl Write for Body<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write_all_at(bytes, self.bytes.start)?;
        self.checksum.update(bytes);
        self.bytes.start += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a block whose compressed body comes from `pack`, and returns where it ends.
fn write_packed(
    (kind, plain): (Kind, usize),
    (file, offset): (&File, u64),
    pack: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<u64> {
    let start = offset + HEADER as u64;
    let mut writer = vault::Writer::new(Body { file, bytes: start..u64::MAX, checksum: Default::default() })?;
    pack(&mut writer)?;
    let Body { bytes, checksum, .. } = writer.finish()?;
    file.write_all_at(&header(kind, bytes.start - start, plain, checksum.finalize()), offset)?;
    Ok(bytes.start)
}

/// Writes a block with large values a piece at a time, and returns where it ends.
pub fn write(kind: Kind, body: Rope, file: &File, offset: u64) -> Result<u64> {
    write_packed((kind, body.len()), (file, offset), |out| {
        let mut packer = zstd::Encoder::new(out, 1)?;
        body.pieces(|piece| piece).try_for_each(|piece| packer.write_all(&piece?))?;
        Ok(packer.finish().map(drop)?)
    })
}

fn read(file: &File, buffer: &mut [u8], offset: u64) -> Result<()> {
    file.read_exact_at(buffer, offset)
        .map_err(|why| if why.kind() == std::io::ErrorKind::UnexpectedEof { damaged(offset) } else { why.into() })
}

fn each_piece(mut input: impl BufRead, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    while let piece @ [_, ..] = input.fill_buf()? {
        let length = piece.len();
        visit(piece)?;
        input.consume(length);
    }
    Ok(())
}

impl Frame {
    pub fn at(file: &File, offset: u64) -> Result<Self> {
        let mut header = [0; HEADER];
        read(file, &mut header, offset)?;
        let (mut fields, mut checksum) = header.split_at(HEADER - 4);
        let sound = crc32fast::hash(fields) == checksum.get_u32_le();
        let kind = Kind::of(fields.get_u8()).filter(|_| sound).ok_or_else(|| damaged(offset))?;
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

    /// Lets `work` read the stored body. Whatever that makes of it, a wrong checksum comes first, as it means damage.
    fn checked(&self, file: &File, work: impl FnOnce(&mut dyn BufRead) -> Result<()>) -> Result<()> {
        let body = Body { file, bytes: self.offset + HEADER as u64..self.end(), checksum: Default::default() };
        let mut body = BufReader::with_capacity(self.stored.clamp(1, PIECE) as usize, body);
        let done = work(&mut body);
        each_piece(&mut body, |_| Ok(()))?;
        if body.into_inner().checksum.finalize() == self.checksum { done } else { Err(damaged(self.offset)) }
    }

    pub fn check(&self, file: &File) -> Result<()> {
        self.checked(file, |_| Ok(()))
    }

    /// Writes it to another file under the newest key, and returns where it ends there.
    pub fn copy(&self, file: &File, to: &File, offset: u64) -> Result<u64> {
        write_packed((self.kind, self.plain as usize), (to, offset), |out| {
            self.checked(file, |body| each_piece(vault::Reader::new(body)?, |piece| Ok(out.write_all(piece)?)))
        })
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
            let unpack = |piece: &[u8]| {
                let mut input = InBuffer::around(piece);
                while input.pos() < piece.len() {
                    if unpacker.decompress_stream(&mut output, &mut input).is_err() || output.pos() as u64 > self.plain
                    {
                        return Err(damaged(self.offset));
                    }
                }
                Ok(())
            };
            self.checked(file, |body| each_piece(vault::Reader::new(body)?, unpack))
        })?;
        if plain.len() as u64 == self.plain { Ok(plain.into()) } else { Err(damaged(self.offset)) }
    }
}
