//! Keeps history for work that is under way, and has no file yet that would.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use super::Journal;
use crate::model::EventId;

/// Each holder in words, with the first event that it needs.
#[derive(Default)]
pub(super) struct Pins(Mutex<BTreeMap<u64, (String, EventId)>>);

pub struct Pin<'a> {
    pins: &'a Pins,
    key: u64,
}

impl Pins {
    fn all(&self) -> MutexGuard<'_, BTreeMap<u64, (String, EventId)>> {
        self.0.lock().expect("a holder panicked")
    }
}

impl Drop for Pin<'_> {
    fn drop(&mut self) {
        self.pins.all().remove(&self.key);
    }
}

impl Journal {
    /// Keeps all that is journaled from now on, until the result is dropped.
    pub fn pin(self: &std::sync::Arc<Self>, holder: String) -> Pin<'_> {
        let key = rand::random();
        self.pins.all().insert(key, (holder, self.view().end()));
        Pin { pins: &self.pins, key }
    }

    pub fn pins(&self) -> Vec<(String, EventId)> {
        self.pins.all().values().cloned().collect()
    }
}
