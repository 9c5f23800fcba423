//! Readers take turns with the blocks that hold large values, so that memory does not grow with their number.
//!
//! A reader may hold locks, and the one before it may be stalled by its client. So no wait is longer than [`PATIENCE`].

use std::sync::{Arc, Mutex, OnceLock, Weak};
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
    begun: OnceLock<Instant>,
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

/// Readers go in the order of asking, except for one that still has a block: those before it may be waiting for that.
fn await_turn(bytes: u64) -> Arc<Turn> {
    let lock = || TURNS.lock().expect("a reader panicked");
    let own = Arc::new(Turn { reader: thread::current().id(), bytes, asked: Instant::now(), begun: OnceLock::new() });
    lock().push(Arc::downgrade(&own));
    loop {
        let mut all = lock();
        all.retain(|turn| turn.strong_count() > 0);
        let (ours, others): (Vec<_>, Vec<_>) =
            all.iter().filter_map(Weak::upgrade).partition(|turn| turn.reader == own.reader);
        let is_ahead = |turn: &&Arc<Turn>| match turn.begun.get() {
            Some(begun) => begun.elapsed() < PATIENCE,
            None => ours.len() == 1 && turn.asked < own.asked,
        };
        let ahead: u64 = others.iter().filter(is_ahead).map(|turn| turn.bytes).sum();
        if ahead == 0 || ahead.saturating_add(bytes) <= ALLOWANCE || own.asked.elapsed() > PATIENCE {
            own.begun.get_or_init(Instant::now);
            return own;
        }
        drop((all, others));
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
