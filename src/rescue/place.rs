//! Where a version of a row lies in its table: its `ctid`.

use std::fmt;

use crate::model::sql::Fragment;

/// Room for the rows of a page of 32 kB.
const OFFSET_BITS: u32 = 11;

/// In the order of a sequential scan. No row has the place 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place(pub u64);

impl Place {
    pub const BITS: u32 = 32 + OFFSET_BITS;

    pub fn new(block: u32, offset: u16) -> Self {
        Self(u64::from(block) << OFFSET_BITS | u64::from(offset))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (block, offset) = text.strip_prefix('(')?.strip_suffix(')')?.split_once(',')?;
        Some(Self::new(block.parse().ok()?, offset.parse().ok()?))
    }
}

/// As an element of an array.
impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "\"({},{})\"", self.0 >> OFFSET_BITS, self.0 & ((1 << OFFSET_BITS) - 1))
    }
}

impl Fragment for Place {}
