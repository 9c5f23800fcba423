//! Puts WAL records together from pages and files, and checks each.

use std::io::Read;

use super::archive::{Archive, missing};
use crate::error::{Code, Error, Result};
use crate::model::Lsn;

pub const RECORD_HEADER: usize = 24;
const SHORT_PAGE_HEADER: u64 = 24;
const LONG_PAGE_HEADER: u64 = 40;
const CONTINUES_A_RECORD: u16 = 0x1;
/// The server crashed in the middle of a record, and wrote on from this page.
const OVERWRITES_A_RECORD: u16 = 0x8;
const SWITCH: [u8; 2] = [0x40, 0];
/// The first two bytes of a page, by major version.
const MAGIC: [(u16, u32); 5] = [(0xD10D, 14), (0xD110, 15), (0xD113, 16), (0xD116, 17), (0xD118, 18)];

pub fn number<const N: usize>(bytes: &[u8], at: usize) -> u64 {
    let mut wide = [0; 8];
    wide[..N].copy_from_slice(bytes.get(at..at + N).unwrap_or(&[0; N]));
    u64::from_le_bytes(wide)
}

/// The position of its first byte, the page's flags if it is all of that, and where its bytes lie in the file.
type RestOfPage = (u64, Option<u16>, std::ops::Range<usize>);

pub struct Reader<'a> {
    archive: &'a Archive<'a>,
    /// Whether the files that it has read stay in the archive's directory.
    pub keeps_files: bool,
    /// Where the next record begins, or the page that it begins on.
    position: u64,
    segment: Option<(u64, String)>,
    bytes: Vec<u8>,
    page_bytes: u64,
    record: Vec<u8>,
    /// The file that it looked for in vain.
    absent: Option<String>,
}

impl<'a> Reader<'a> {
    pub fn at(archive: &'a Archive<'a>, lsn: Lsn) -> Self {
        let (segment, bytes, page_bytes, record, absent) = Default::default();
        Self { archive, keeps_files: true, position: lsn.0, segment, bytes, page_bytes, record, absent }
    }

    pub fn version(&self) -> u32 {
        self.archive.version
    }

    /// The end of the last record.
    pub fn position(&self) -> Lsn {
        Lsn(self.position)
    }

    /// Once there are no more records: the error for a file that is needed, and whether the archive should have it.
    pub fn ending(&self) -> (Error, bool) {
        match (&self.absent, &self.segment) {
            (Some(name), _) => (missing(name, self.archive.explain_absence()), self.archive.should_have(name)),
            (None, segment) => {
                let name = segment.as_ref().map_or("", |(_, name)| name);
                let detail = format!("it has no valid record at LSN {}", self.position());
                (missing(name, detail), self.archive.should_have(name))
            }
        }
    }

    fn load(&mut self, position: u64) -> Result<bool> {
        let Archive { segment_bytes, system, .. } = *self.archive;
        let wanted = position / segment_bytes;
        if self.segment.as_ref().is_some_and(|(segment, _)| *segment == wanted) {
            return Ok(true);
        }
        let name = self.archive.timelines.file_name(wanted, segment_bytes);
        let Some(path) = self.archive.fetch(&name)? else {
            self.absent = Some(name);
            return Ok(false);
        };
        self.bytes.clear();
        fs_err::File::open(path)?.take(segment_bytes).read_to_end(&mut self.bytes)?;
        self.bytes.resize(segment_bytes as usize, 0);
        if !self.keeps_files {
            self.archive.forget(&name);
        }
        let version = MAGIC.iter().find(|(magic, _)| u64::from(*magic) == number::<2>(&self.bytes, 0));
        if version.is_some() && number::<8>(&self.bytes, 24) != system {
            return Err(Error::failed(Code::AnotherCluster, format!("the WAL file {name} belongs to another cluster"))
                .detail(format!(
                    "its system identifier is {}, and the source's is {system}",
                    number::<8>(&self.bytes, 24)
                ))
                .hint("name the backup and the archive of the server in --source"));
        }
        self.segment = Some((wanted, name));
        self.page_bytes = number::<4>(&self.bytes, 36);
        Ok(version.is_some() && self.page_bytes.is_power_of_two() && self.page_bytes <= segment_bytes)
    }

    fn rest_of_page(&mut self, position: u64) -> Result<Option<RestOfPage>> {
        if !self.load(position)? {
            return Ok(None);
        }
        let offset = position % self.archive.segment_bytes;
        let end = (offset / self.page_bytes + 1) * self.page_bytes;
        if !offset.is_multiple_of(self.page_bytes) {
            return Ok(Some((position, None, offset as usize..end as usize)));
        }
        let header = if offset == 0 { LONG_PAGE_HEADER } else { SHORT_PAGE_HEADER };
        let flags = number::<2>(&self.bytes, offset as usize + 2) as u16;
        // A file that the server has recycled has old pages beyond its end.
        let is_current = number::<8>(&self.bytes, offset as usize + 8) == position;
        Ok(is_current.then_some((position + header, Some(flags), (offset + header) as usize..end as usize)))
    }

    /// The next record, with its position. `None` where the valid WAL ends.
    pub fn next(&mut self) -> Result<Option<(Lsn, &[u8])>> {
        let (mut position, mut start, mut length) = (self.position, 0, RECORD_HEADER);
        self.record.clear();
        while self.record.len() < length {
            let Some((first, flags, rest)) = self.rest_of_page(position)? else { return Ok(None) };
            if flags.is_some_and(|flags| flags & OVERWRITES_A_RECORD != 0) {
                self.record.clear();
            }
            if flags.is_some_and(|flags| (flags & CONTINUES_A_RECORD != 0) == self.record.is_empty()) {
                return Ok(None);
            } else if self.record.is_empty() {
                (start, length) = (first, number::<4>(&self.bytes, rest.start) as usize);
                if length < RECORD_HEADER {
                    return Ok(None);
                }
            }
            let taken = rest.len().min(length - self.record.len());
            self.record.extend_from_slice(&self.bytes[rest.start..rest.start + taken]);
            position = first + taken as u64;
        }
        let checksum = crc32c::crc32c_append(crc32c::crc32c(&self.record[RECORD_HEADER..]), &self.record[..20]);
        if u64::from(checksum) != number::<4>(&self.record, 20) {
            return Ok(None);
        }
        let is_switch = [self.record[16] & 0xF0, self.record[17]] == SWITCH;
        self.position = position.next_multiple_of(if is_switch { self.archive.segment_bytes } else { 8 });
        Ok(Some((Lsn(start), &self.record)))
    }
}
