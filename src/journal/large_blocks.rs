//! Readers take turns with the blocks that hold large values, so that memory does not grow with their number.
//!
//! A reader may hold locks, and the one before it may be stalled by its client. So no wait is longer than [`PATIENCE`].

use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::error::Result;

/// A block of more bytes holds a large value.
pub const LARGE: u64 = 4 << 20;
/// For those of all readers together.
const ALLOWANCE: u64 = 64 << 20;
const PATIENCE: Duration = Duration::from_secs(5);

static TURNS: Mutex<Vec<Weak<Turn>>> = Mutex::new(Vec::new());

struct Turn {
    reader: ThreadId,
    bytes: u64,
    asked: Instant,
}

/// Its turn ends when the last value in it is dropped.
struct Block {
    body: Bytes,
    _turn: Arc<Turn>,
}

impl AsRef<[u8]> for Block {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// In the order of asking.
fn await_turn(bytes: u64) -> Arc<Turn> {
    let own = Arc::new(Turn { reader: thread::current().id(), bytes, asked: Instant::now() });
    let mut turns = TURNS.lock().expect("a reader panicked");
    turns.retain(|turn| turn.strong_count() > 0);
    let earlier = turns.clone();
    turns.push(Arc::downgrade(&own));
    drop(turns);
    loop {
        let others = earlier.iter().filter_map(Weak::upgrade).filter(|turn| turn.reader != own.reader);
        let held: u64 = others.filter(|turn| turn.asked.elapsed() < PATIENCE).map(|turn| turn.bytes).sum();
        if held == 0 || held.saturating_add(bytes) <= ALLOWANCE {
            return own;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Reads a block that takes so many bytes in memory.
pub fn read(bytes: u64, read: impl FnOnce() -> Result<Bytes>) -> Result<Bytes> {
    if bytes <= LARGE {
        return read();
    }
    let turn = await_turn(bytes);
    Ok(Bytes::from_owner(Block { body: read()?, _turn: turn }))
}
