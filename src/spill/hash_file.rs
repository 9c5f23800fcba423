//! A hash table with a fixed amount of memory.
//!
//! Keys fall anywhere in a table, so one that is read and written in a file costs two system calls for each. New
//! entries therefore gather in memory and go to the file in order, and a filter tells most keys that are not there.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{io::Result, path::PathBuf};

use super::pages::Spill;

/// The halves of a key, and its value. The second is never 0 in a slot that is taken.
type Slot = [u64; 3];

trait Slots {
    fn slot(&mut self, at: u64) -> Result<Slot>;
    fn put(&mut self, at: u64, slot: Slot) -> Result<()>;
}

impl Slots for Vec<Slot> {
    fn slot(&mut self, at: u64) -> Result<Slot> {
        Ok(self[at as usize])
    }

    fn put(&mut self, at: u64, slot: Slot) -> Result<()> {
        self[at as usize] = slot;
        Ok(())
    }
}

impl Slots for Spill {
    fn slot(&mut self, at: u64) -> Result<Slot> {
        self.get(at)
    }

    fn put(&mut self, at: u64, slot: Slot) -> Result<()> {
        self.set(at, slot)
    }
}

/// Slots go by a key's top bits, so copying one table to another goes through both in order.
struct Table<S> {
    slots: S,
    bits: u32,
    len: u64,
}

impl<S: Slots> Table<S> {
    /// The slot that holds the key or is free for it.
    fn find(&mut self, key: [u64; 2]) -> Result<(u64, Slot)> {
        let mut at = key[0] >> (64 - self.bits);
        loop {
            let slot = self.slots.slot(at)?;
            if [slot[0], slot[1]] == key || slot[1] == 0 {
                return Ok((at, slot));
            }
            at = (at + 1) & ((1 << self.bits) - 1);
        }
    }

    fn set(&mut self, slot: Slot) -> Result<()> {
        let (at, old) = self.find([slot[0], slot[1]])?;
        self.len += u64::from(old[1] == 0);
        self.slots.put(at, slot)
    }

    fn each(&mut self, mut visit: impl FnMut(Slot) -> Result<()>) -> Result<()> {
        (0..1 << self.bits)
            .try_for_each(|at| self.slots.slot(at).and_then(|slot| if slot[1] == 0 { Ok(()) } else { visit(slot) }))
    }
}

fn is_crowded(len: u64, bits: u32) -> bool {
    len * 4 > 3 << bits
}

fn in_memory(bits: u32) -> Table<Vec<Slot>> {
    Table { slots: vec![[0; 3]; 1 << bits], bits, len: 0 }
}

/// Which word of the filter has a key's bits, and those.
fn filtered(filter: &[u64], [high, low, ..]: Slot) -> (usize, u64) {
    let bits = [8, 14, 20].into_iter().fold(0, |bits, shift| bits | 1 << (low >> shift & 63));
    (((u128::from(high) * filter.len() as u128) >> 64) as usize, bits)
}

/// What the tables above `SMALL` may still take together, so that two large plans need little more than one.
static SPARE: AtomicUsize = AtomicUsize::new(96 << 20);
const SMALL: usize = 4 << 20;

struct Share(usize);

impl Share {
    fn take(bytes: usize) -> Option<Self> {
        let bytes = if bytes > SMALL { bytes } else { 0 };
        SPARE.fetch_update(Relaxed, Relaxed, |spare| spare.checked_sub(bytes)).ok().map(|_| Self(bytes))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        SPARE.fetch_add(self.0, Relaxed);
    }
}

/// From 128-bit hashes to numbers; an absent key gives 0.
pub struct HashFile {
    dir: PathBuf,
    memory: usize,
    recent: Table<Vec<Slot>>,
    share: Share,
    /// With its filter.
    older: Option<(Table<Spill>, Vec<u64>)>,
}

impl HashFile {
    /// It takes about half as much again as `memory` while it grows, and once it has a file.
    pub fn new(dir: PathBuf, memory: usize) -> Self {
        Self { dir, memory, recent: in_memory(6), share: Share(0), older: None }
    }

    /// One bit marks a slot as taken. Callers derive keys that differ in only that bit, so they are spread out first.
    /// Those that differ only in the next two stay neighbours.
    fn halves(key: u128) -> [u64; 2] {
        const ODD: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
        let spread = (key & !6).wrapping_mul(ODD) ^ key & 6;
        [(spread >> 64) as u64, spread as u64 | 1]
    }

    /// Brings the keys' slots into the processor's cache. Memory answers many requests at once about as fast as one.
    pub fn warm(&self, keys: &[u128]) {
        let slot = |key: &u128| self.recent.slots[(Self::halves(*key)[0] >> (64 - self.recent.bits)) as usize];
        std::hint::black_box(keys.iter().map(slot).fold(0, |all, [first, _, last]| all ^ first ^ last));
    }

    pub fn get(&mut self, key: u128) -> Result<u64> {
        let key @ [high, low] = Self::halves(key);
        let (_, found) = self.recent.find(key)?;
        let Some((older, filter)) = self.older.as_mut() else { return Ok(found[2]) };
        if found[1] != 0 {
            return Ok(found[2]);
        }
        let (word, bits) = filtered(filter, [high, low, 0]);
        Ok(if filter[word] & bits == bits { older.find(key)?.1[2] } else { 0 })
    }

    pub fn set(&mut self, key: u128, value: u64) -> Result<()> {
        let [high, low] = Self::halves(key);
        self.recent.set([high, low, value])?;
        if !is_crowded(self.recent.len, self.recent.bits) {
            return Ok(());
        }
        let bytes = Some(size_of::<Slot>() << (self.recent.bits + 1)).filter(|bytes| *bytes <= self.memory);
        let Some(share) = bytes.and_then(Share::take) else { return self.write_out() };
        let mut larger = in_memory(self.recent.bits + 1);
        self.recent.each(|slot| larger.set(slot))?;
        (self.recent, self.share) = (larger, share);
        Ok(())
    }

    fn write_out(&mut self) -> Result<()> {
        let in_file = |bits| Table { slots: Spill::new(self.dir.clone(), self.memory / 32), bits, len: 0 };
        let (older, filter) =
            self.older.get_or_insert_with(|| (in_file(self.recent.bits + 1), vec![0; self.memory / 32]));
        while is_crowded(older.len + self.recent.len, older.bits) {
            let mut larger = in_file(older.bits + 1);
            older.each(|slot| if slot[2] == 0 { Ok(()) } else { larger.set(slot) })?;
            *older = larger;
        }
        self.recent.each(|slot| {
            let (word, bits) = filtered(filter, slot);
            filter[word] |= bits;
            older.set(slot)
        })?;
        self.recent.slots.fill([0; 3]);
        self.recent.len = 0;
        Ok(())
    }
}

#[test]
fn a_table_far_larger_than_its_memory_forgets_nothing() {
    let mut table = HashFile::new(std::env::temp_dir(), 8192);
    let key = |n: u64| xxhash_rust::xxh3::xxh3_128(&n.to_le_bytes());
    for n in 1..20_000 {
        table.set(key(n), n).unwrap();
        (n % 7 == 0).then(|| table.set(key(n / 7), n % 2).unwrap());
    }
    for n in 1..21_000 {
        let wanted = if n * 7 < 20_000 { n % 2 } else { n * u64::from(n < 20_000) };
        assert_eq!(table.get(key(n)).unwrap(), wanted);
    }
}

#[test]
fn keys_that_differ_in_any_one_bit_are_kept_apart() {
    for key in [0, u128::MAX, xxhash_rust::xxh3::xxh3_128(b"a row")] {
        let mut table = HashFile::new(std::env::temp_dir(), 8192);
        (0..128).for_each(|bit| table.set(key ^ 1 << bit, bit + 1).unwrap());
        assert_eq!(table.get(key).unwrap(), 0);
        (0..128).for_each(|bit| assert_eq!(table.get(key ^ 1 << bit).unwrap(), bit + 1));
    }
}
