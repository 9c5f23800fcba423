//! The durable queue of transactions: a sled index over append-only segment files.
//!
//! Always: readers see whole transactions, and only those synced to disk. Nothing lives only in sled.
//! Sequence values are not journaled. `docs/journal.md` gives the format.

mod audit;
mod copies;
mod damage;
mod directory;
mod discard;
mod erasures;
#[cfg(test)]
pub mod fixture;
mod frame;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod history;
mod horizon;
mod index;
mod keys;
mod large_blocks;
mod pins;
mod reader;
mod rewrite;
mod rows;
mod segment;
mod storage;
mod upgrade;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, RwLock};

use fs_err::File;

use crate::error::{Error, Result};
use crate::model::{Gap, Lsn};
use index::Index;
use segment::{Start, Summary};

pub use audit::Deed;
pub use copies::{Base, CopyStore, TableCopy};
pub use damage::Verification;
pub use directory::{DataDir, Identity, fingerprint};
pub use discard::Needed;
pub use erasures::{Erasure, Erasures, Period, Trace};
pub use history::{History, Unseen};
pub use horizon::Horizon;
pub use index::{Span, Window};
pub use keys::{FollowedKeys, Sought, key_hash};
pub use reader::{Entry, Event, View};
pub use rewrite::{AsItIs, Editor};
pub use storage::{Checked, DiskAlone, Fault, Storage, Tip, Wal};
pub use writer::{Synced, Writer};

#[cfg(any(test, fuzzing))]
pub use fuzz::read_blocks;

pub struct Journal {
    identity: Identity,
    segments: PathBuf,
    storage: Arc<dyn Storage>,
    /// Whether this process has the data directory, and may write to it.
    is_owned: bool,
    /// A file was found damaged or missing, and definitions may have gone with it.
    pub lacks_definitions: AtomicBool,
    /// The columns that name migrations, in the version tables of tools that walback does not know.
    pub version_columns: std::sync::OnceLock<Vec<crate::model::name::ColumnPattern>>,
    index: Index,
    copies: CopyStore,
    head: RwLock<reader::Head>,
    tail: Mutex<reader::Tail>,
    files: Mutex<Files>,
    retired: Mutex<discard::Retirements>,
    pins: pins::Pins,
    /// The writer seals a segment that has this size, or a number below the other.
    segment_bytes: AtomicU64,
    seal_below: AtomicU64,
}

#[derive(Default)]
struct Files {
    /// The segment last read, so that the pieces of the tail share one descriptor.
    recent: Option<(u64, Arc<File>)>,
    /// How often this process has rewritten each.
    generations: BTreeMap<u64, u64>,
}

impl Files {
    /// Returns the segment's new generation.
    fn outdate(&mut self, number: u64) -> u64 {
        self.recent = None;
        *self.generations.entry(number).and_modify(|count| *count += 1).or_insert(1)
    }
}

impl Journal {
    /// Recovers from any crash, rebuilds the index, and returns the journal with its only writer.
    pub fn open(dir: &DataDir, identity: Identity) -> Result<(Arc<Self>, Writer)> {
        Self::open_with(dir, identity, writer::SEGMENT_BYTES)
    }

    fn open_with(dir: &DataDir, identity: Identity, segment_bytes: u64) -> Result<(Arc<Self>, Writer)> {
        crate::files::remove_drafts(&dir.path().join("segments"))?;
        let index = Index::create(Some(&dir.path().join("index")))?;
        let copies = CopyStore::open(dir.subdirectory("copies")?, dir.storage().clone(), true)?;
        dir.subdirectory("segments")?;
        let (journal, summary) = Self::load(dir, identity, index, copies, true)?;
        journal.segment_bytes.store(segment_bytes, std::sync::atomic::Ordering::Relaxed);
        journal.delete_discarded()?;
        Ok((journal.clone(), Writer::resume(journal, summary)?))
    }

    /// The journal as it lies on disk, without writing anything there.
    pub fn read_only(dir: &DataDir, identity: Identity) -> Result<View> {
        let copies = CopyStore::open(dir.path().join("copies"), dir.storage().clone(), false)?;
        Ok(Self::load(dir, identity, Index::create(None)?, copies, false)?.0.view())
    }

    /// Returns it with the segment to append to.
    fn load(
        dir: &DataDir,
        identity: Identity,
        index: Index,
        copies: CopyStore,
        is_owned: bool,
    ) -> Result<(Arc<Self>, Summary)> {
        let (segments, storage) = (dir.path().join("segments"), dir.storage().clone());
        let remains = horizon::Remains::load(&segments)?;
        let mut is_damaged = remains.is_none();
        let horizon::Remains { horizon, noted, gaps } = remains.unwrap_or_default();
        let mut head = reader::Head::new(identity.start_lsn.max(horizon.position), horizon.event);
        let mut history = History::new(&identity);
        let first = horizon.segment.max(1);
        history.move_to(horizon);
        history.erasures = Arc::new(Erasures::load(&segments)?);
        history.absorb(&noted, &gaps);
        let mut unsealed = None;
        let mut numbers =
            segment::numbers(&*storage, &segments)?.into_iter().filter(|number| *number >= first).peekable();
        let mut next_number = first;
        let known = damage::load(&segments);
        let mut quarantined = Vec::new();
        while let Some(number) = numbers.next() {
            next_number = number + 1;
            let Some((summary, sealed)) =
                segment::load(&storage.open_head(&segment::path(&segments, number))?, number)?
            else {
                continue;
            };
            if summary.start.position > head.position {
                is_damaged = true;
                history.gaps.push(lost(head.position, &summary.start, &segments));
            }
            history.absorb(&summary.noted, &summary.gaps);
            // An unsealed one has just been cut back to its damage, and other bytes will come to lie there.
            for own in known.iter().filter(|own| sealed && own.segment == number) {
                history.absorb(&[], std::slice::from_ref(&own.gap));
                quarantined.push(own.clone());
            }
            let reopen = !sealed && numbers.peek().is_none();
            let closed = summary.spans.len().saturating_sub(reopen.into());
            summary.spans[..closed].iter().try_for_each(|span| index.insert(span))?;
            head.absorb(&summary, summary.spans.get(closed));
            unsealed = reopen.then_some(summary);
        }
        if is_owned && quarantined.len() < known.len() {
            damage::save(&segments, &quarantined)?;
        }
        head.history = Arc::new(history);
        head.quarantined = Arc::new(quarantined);
        let start = Start { first: head.end, position: head.position, time: chrono::Utc::now() };
        let summary = unsealed.unwrap_or_else(|| Summary::new(next_number, start));
        // Its number must be known before anything is written to it, since all before it count as sealed.
        if is_owned {
            head.absorb(&summary, summary.spans.last());
        }
        let head = RwLock::new(head);
        let (tail, files, retired, segment_bytes, seal_below) = Default::default();
        let journal = Self {
            identity,
            segments,
            storage,
            is_owned,
            lacks_definitions: is_damaged.into(),
            index,
            copies,
            head,
            tail,
            files,
            retired,
            pins: Default::default(),
            version_columns: Default::default(),
            segment_bytes,
            seal_below,
        };
        Ok((Arc::new(journal), summary))
    }

    fn open_segment(&self, number: u64, generation: u64) -> Result<Arc<File>> {
        let current = || match self.files.lock().expect("a reader panicked") {
            files if files.generations.get(&number).is_some_and(|now| *now != generation) => {
                Err(Error::stale("a part of the journal has been written anew, by an erasure or a purge"))
            }
            files => Ok(files),
        };
        if let Some((_, file)) = current()?.recent.as_ref().filter(|(open, _)| *open == number) {
            return Ok(file.clone());
        }
        // It may have to be fetched, which no other reader must wait for.
        let file = Arc::new(self.storage.open(&self.segment_path(number))?);
        current()?.recent = Some((number, file.clone()));
        Ok(file)
    }

    fn segment_path(&self, number: u64) -> PathBuf {
        segment::path(&self.segments, number)
    }

    fn segment_numbers(&self) -> Result<Vec<u64>> {
        segment::numbers(&*self.storage, &self.segments)
    }

    /// `None` if it is missing, or holds nothing.
    fn summary(&self, number: u64) -> Result<Option<Summary>> {
        match self.storage.open_head(&self.segment_path(number)) {
            Err(why) if why.kind() == std::io::ErrorKind::NotFound => Ok(None),
            file => Ok(segment::load(&file?, number)?.map(|(summary, _)| summary)),
        }
    }

    pub fn copies(&self) -> &CopyStore {
        &self.copies
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The journal as it is now. Later appends do not show in it.
    pub fn view(self: &Arc<Self>) -> View {
        View::new(self.clone(), self.head.read().expect("the writer panicked").clone())
    }
}

/// A small file from which the journal can be opened in place of a sealed segment or a table copy.
pub fn head_of(path: &Path, file: &File) -> Result<Option<Vec<u8>>> {
    match path.extension().and_then(|ending| ending.to_str()) {
        Some("seg") => segment::head(file),
        Some("copy") => copies::head(file),
        _ => Ok(None),
    }
}

fn lost(from_lsn: Lsn, next: &Start, segments: &Path) -> Gap {
    let reason = format!("a segment file in {} is missing or damaged", segments.display());
    Gap { from_lsn, to_lsn: next.position, until: next.time, reason }
}

#[cfg(test)]
mod tests;
