//! Long lists on disk, read a page at a time: length-prefixed zstd frames of JSON lines, each encrypted by itself.

use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::thread::JoinHandle;

use fs_err::os::unix::fs::OpenOptionsExt;
use fs_err::{File, OpenOptions};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use utoipa::ToSchema;

use crate::error::{Code, Error, Result};
use crate::vault;

const FRAME_BYTES: usize = 256 * 1024;
/// The fastest that still finds the names which every line repeats.
const LEVEL: i32 = -3;
/// A page ends early once it holds this much.
const PAGE_BYTES: usize = 8 << 20;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Pass it as `cursor` for the next page. Null on the last.
    pub next_cursor: Option<String>,
}

impl<T> Page<T> {
    /// A part of a short list, whose names serve as its cursors.
    pub fn of_named(mut items: Vec<T>, name: fn(&T) -> &String, cursor: Option<&str>, limit: usize) -> Result<Self> {
        let first = cursor.map(|cursor| items.iter().position(|item| name(item) == cursor).ok_or_else(bad_cursor));
        items.drain(..first.transpose()?.unwrap_or(0));
        let next_cursor = items.get(limit).map(|next| name(next).clone());
        items.truncate(limit);
        Ok(Self { items, next_cursor })
    }

    /// The first documents of a list whose ids serve as its cursors.
    pub fn of_ids(ids: Vec<String>, limit: usize, load: impl Fn(&str) -> Result<T>) -> Result<Self> {
        let items = ids.iter().take(limit).map(|id| load(id)).collect::<Result<_>>()?;
        Ok(Self { items, next_cursor: (ids.len() > limit).then(|| ids[limit - 1].clone()) })
    }
}

pub fn bad_cursor() -> Error {
    Error::usage(Code::BadCursor, "the cursor is not one that this list gave out").hint("pass next_cursor unchanged")
}

/// Its lines, or `None` at the end of the file.
fn next_frame(file: &mut File) -> std::io::Result<Option<Vec<u8>>> {
    let mut length = [0; 8];
    if file.read_exact(&mut length).is_err() {
        return Ok(None);
    }
    zstd::decode_all(vault::Reader::new(std::io::BufReader::new(file.take(u64::from_le_bytes(length))))?).map(Some)
}

pub struct Listing {
    file: File,
    lines: Vec<u8>,
    /// The last full frame, which is compressed while the next one fills.
    packing: Option<JoinHandle<io::Result<Vec<u8>>>>,
}

fn pack(lines: &[u8]) -> io::Result<Vec<u8>> {
    vault::seal(zstd::bulk::compress(lines, LEVEL)?)
}

impl Listing {
    /// With `append`, keeps what an interrupted job has listed.
    pub fn create(path: &Path, append: bool) -> Result<Self> {
        let file =
            OpenOptions::new().create(true).write(true).append(append).truncate(!append).mode(0o600).open(path)?;
        Ok(Self { file, lines: Vec::new(), packing: None })
    }

    pub fn push(&mut self, item: &impl Serialize) -> Result<()> {
        serde_json::to_writer(&mut self.lines, item)?;
        self.end_line()
    }

    /// For an item that is JSON already.
    pub fn push_json(&mut self, item: &[u8]) -> Result<()> {
        self.lines.extend_from_slice(item);
        self.end_line()
    }

    fn end_line(&mut self) -> Result<()> {
        self.lines.push(b'\n');
        if self.lines.len() >= FRAME_BYTES {
            self.await_packing()?;
            let lines = std::mem::replace(&mut self.lines, Vec::with_capacity(2 * FRAME_BYTES));
            self.packing = Some(std::thread::spawn(move || pack(&lines)));
        }
        Ok(())
    }

    fn await_packing(&mut self) -> Result<()> {
        let packed = self.packing.take().map(|packing| packing.join().expect("compressing does not panic"));
        packed.map_or(Ok(()), |packed| self.write_frame(&packed?))
    }

    fn write_frame(&mut self, packed: &[u8]) -> Result<()> {
        Ok(self.file.write_all(&[&(packed.len() as u64).to_le_bytes(), packed].concat())?)
    }

    pub fn sync(&mut self) -> Result<()> {
        self.await_packing()?;
        if !self.lines.is_empty() {
            let lines = std::mem::take(&mut self.lines);
            self.write_frame(&pack(&lines)?)?;
        }
        Ok(self.file.sync_data()?)
    }

    /// Puts a list in its own place, with what `edit` makes of each line. It stops at a frame that a crash has cut short.
    pub fn rewrite(path: &Path, mut edit: impl FnMut(&[u8]) -> Result<Option<Vec<u8>>>) -> Result<()> {
        if !path.exists() {
            return Ok(());
        }
        let (mut old, draft) = (File::open(path)?, crate::files::draft_of(path)?);
        let mut new = Self::create(draft.path(), false)?;
        while let Ok(Some(lines)) = next_frame(&mut old) {
            for line in lines.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()) {
                edit(line)?.map(|line| new.push_json(&line)).transpose()?;
            }
        }
        new.sync()?;
        Ok(crate::files::persist(draft, path)?)
    }

    /// A cursor is a frame's offset and a line in it.
    pub fn page<T: DeserializeOwned>(path: &Path, cursor: Option<&str>, limit: usize) -> Result<Page<T>> {
        let read_cursor =
            |(offset, line): (&str, &str)| offset.parse::<u64>().ok().filter(|at| *at < 1 << 48).zip(line.parse().ok());
        let (mut offset, mut skip): (u64, usize) =
            cursor.unwrap_or("0-0").split_once('-').and_then(read_cursor).ok_or_else(bad_cursor)?;
        let mut page = Page { items: Vec::new(), next_cursor: None };
        let mut file = match File::open(path) {
            Err(why) if why.kind() == ErrorKind::NotFound => return Ok(page),
            opened => opened?,
        };
        file.seek(SeekFrom::Start(offset))?;
        let mut bytes = 0;
        while let Some(lines) = next_frame(&mut file).map_err(|_| bad_cursor())? {
            for (at, line) in lines.split_inclusive(|byte| *byte == b'\n').enumerate().skip(std::mem::take(&mut skip)) {
                if page.items.len() >= limit || bytes >= PAGE_BYTES {
                    page.next_cursor = Some(format!("{offset}-{at}"));
                    return Ok(page);
                }
                bytes += line.len();
                page.items.push(serde_json::from_slice(line)?);
            }
            offset = file.stream_position()?;
        }
        Ok(page)
    }
}
