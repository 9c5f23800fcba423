//! Scratch storage with a fixed amount of memory: a file behind a page cache, and a hash table on top of it.
//!
//! The files have no name, so a crash leaves nothing behind. A small plan never creates one.

use std::{fs::File, io::Result, os::unix::fs::FileExt, path::PathBuf};

const PAGE: usize = 4096;

struct Page {
    number: u64,
    dirty: bool,
    bytes: Box<[u8; PAGE]>,
}

/// Bytes that were never written read as zero.
pub struct Spill {
    dir: PathBuf,
    file: Option<File>,
    /// Pages from this one on are not in the file.
    stored: u64,
    cache: Vec<Option<Page>>,
}

impl Spill {
    pub fn new(dir: PathBuf, memory: usize) -> Self {
        Self { dir, file: None, stored: 0, cache: (0..memory.div_ceil(PAGE)).map(|_| None).collect() }
    }

    fn page(&mut self, number: u64) -> Result<&mut Page> {
        let slot = (number % self.cache.len() as u64) as usize;
        let page = self.cache[slot].get_or_insert_with(|| Page { number, dirty: false, bytes: Box::new([0; PAGE]) });
        if page.number != number {
            let file = match &mut self.file {
                Some(file) => file,
                none => none.insert(tempfile::tempfile_in(&self.dir)?),
            };
            if page.dirty {
                file.write_all_at(&page.bytes[..], page.number * PAGE as u64)?;
                self.stored = self.stored.max(page.number + 1);
            }
            if number < self.stored {
                file.read_exact_at(&mut page.bytes[..], number * PAGE as u64)?;
            } else {
                page.bytes.fill(0);
            }
            (page.number, page.dirty) = (number, false);
        }
        Ok(page)
    }

    pub fn read(&mut self, mut offset: u64, mut into: &mut [u8]) -> Result<()> {
        while !into.is_empty() {
            let within = offset as usize % PAGE;
            let (piece, rest) = into.split_at_mut(into.len().min(PAGE - within));
            piece.copy_from_slice(&self.page(offset / PAGE as u64)?.bytes[within..within + piece.len()]);
            (offset, into) = (offset + piece.len() as u64, rest);
        }
        Ok(())
    }

    pub fn write(&mut self, mut offset: u64, mut from: &[u8]) -> Result<()> {
        while !from.is_empty() {
            let within = offset as usize % PAGE;
            let (piece, rest) = from.split_at(from.len().min(PAGE - within));
            let page = self.page(offset / PAGE as u64)?;
            page.bytes[within..within + piece.len()].copy_from_slice(piece);
            page.dirty = true;
            (offset, from) = (offset + piece.len() as u64, rest);
        }
        Ok(())
    }

    /// Element `at` of an array of `[u64; N]`.
    pub fn get<const N: usize>(&mut self, at: u64) -> Result<[u64; N]> {
        let mut words = [[0; 8]; N];
        self.read(at * 8 * N as u64, words.as_flattened_mut())?;
        Ok(words.map(u64::from_ne_bytes))
    }

    pub fn set<const N: usize>(&mut self, at: u64, words: [u64; N]) -> Result<()> {
        self.write(at * 8 * N as u64, words.map(u64::to_ne_bytes).as_flattened())
    }
}

/// From 128-bit hashes to numbers; an absent key gives 0.
pub struct HashFile {
    slots: Spill,
    memory: usize,
    bits: u32,
    len: u64,
}

impl HashFile {
    pub fn new(dir: PathBuf, memory: usize) -> Self {
        Self { slots: Spill::new(dir, memory), memory, bits: 8, len: 0 }
    }

    /// The slot that holds the key or is free for it. Slots go by the top bits, so growing copies in order.
    fn find(&mut self, key: [u64; 2]) -> Result<(u64, [u64; 3])> {
        let mut at = key[0] >> (64 - self.bits);
        loop {
            let slot = self.slots.get::<3>(at)?;
            if slot[..2] == key || slot[1] == 0 {
                return Ok((at, slot));
            }
            at = (at + 1) % (1 << self.bits);
        }
    }

    fn halves(key: u128) -> [u64; 2] {
        [(key >> 64) as u64, key as u64 | 1]
    }

    pub fn get(&mut self, key: u128) -> Result<u64> {
        Ok(self.find(Self::halves(key))?.1[2])
    }

    pub fn set(&mut self, key: u128, value: u64) -> Result<()> {
        let key = Self::halves(key);
        let (at, slot) = self.find(key)?;
        self.slots.set(at, [key[0], key[1], value])?;
        self.len += u64::from(slot[1] == 0);
        if self.len * 4 > 3 << self.bits { self.grow() } else { Ok(()) }
    }

    fn grow(&mut self) -> Result<()> {
        let mut larger = Self { bits: self.bits + 1, ..Self::new(self.slots.dir.clone(), self.memory) };
        for at in 0..1 << self.bits {
            let [high, low, value] = self.slots.get(at)?;
            if value != 0 {
                larger.set(u128::from(high) << 64 | u128::from(low), value)?;
            }
        }
        *self = larger;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_far_larger_than_its_memory_forgets_nothing() {
        let mut table = HashFile::new(std::env::temp_dir(), 2 * PAGE);
        let key = |n: u64| xxhash_rust::xxh3::xxh3_128(&n.to_le_bytes());
        (1..20_000).for_each(|n| table.set(key(n), n).unwrap());
        table.set(key(7), 0).unwrap();
        for n in 1..21_000 {
            assert_eq!(table.get(key(n)).unwrap(), if n == 7 || n >= 20_000 { 0 } else { n });
        }
    }
}
