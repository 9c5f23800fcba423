//! Brings the entries with equal hashes together, with little memory and without reading a file at random.

use std::{io::Result, path::PathBuf};

use super::pages::Spill;
use crate::vault::PAGE;

const BUCKETS: usize = 256;
const ENTRY: usize = 16 + 8;
/// A bucket goes to the file in pieces of this size.
const PIECE: usize = 3 * PAGE;

pub struct Groups {
    file: Spill,
    pieces: u64,
    /// Each with the numbers of its pieces in the file, and the entries since.
    buckets: Vec<(Vec<u64>, Vec<u8>)>,
}

impl Groups {
    pub fn new(dir: PathBuf) -> Self {
        Self { file: Spill::new(dir, PIECE), pieces: 0, buckets: vec![Default::default(); BUCKETS] }
    }

    pub fn add(&mut self, hash: u128, value: u64) -> Result<()> {
        let (pieces, rest) = &mut self.buckets[hash as usize % BUCKETS];
        rest.extend(hash.to_ne_bytes());
        rest.extend(value.to_ne_bytes());
        if rest.len() == PIECE {
            self.file.write(self.pieces * PIECE as u64, rest)?;
            rest.clear();
            pieces.push(self.pieces);
            self.pieces += 1;
        }
        Ok(())
    }

    /// Visits the entries of each hash, in the order of their values. One bucket is in memory at a time.
    pub fn each(mut self, mut visit: impl FnMut(&[(u128, u64)]) -> Result<()>) -> Result<()> {
        let entry = |bytes: &[u8; ENTRY]| {
            let (hash, value) = bytes.first_chunk().zip(bytes.last_chunk()).expect("it has both");
            (u128::from_ne_bytes(*hash), u64::from_ne_bytes(*value))
        };
        let (mut entries, mut piece) = (Vec::new(), vec![0; PIECE]);
        for (pieces, rest) in self.buckets {
            entries.clear();
            entries.extend(rest.as_chunks().0.iter().map(entry));
            for number in pieces {
                self.file.read(number * PIECE as u64, &mut piece)?;
                entries.extend(piece.as_chunks().0.iter().map(entry));
            }
            entries.sort_unstable();
            entries.chunk_by(|own, other| own.0 == other.0).try_for_each(&mut visit)?;
        }
        Ok(())
    }
}

#[test]
fn each_hash_comes_once_with_all_its_values() {
    let mut groups = Groups::new(std::env::temp_dir());
    (0..300_000).rev().for_each(|value| groups.add((value % 100_000).into(), value).unwrap());
    let mut seen = 0;
    let check = |group: &[(u128, u64)]| {
        assert_eq!(group, [0, 100_000, 200_000].map(|more| (group[0].0, group[0].0 as u64 + more)));
        seen += 1;
        Ok(())
    };
    groups.each(check).unwrap();
    assert_eq!(seen, 100_000);
}
