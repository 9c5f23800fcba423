//! The named texts of a schema object. Thousands of objects have the same ones, and share them.

use std::collections::{BTreeMap, HashSet};
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LazyLock, Mutex};

use serde::{Deserialize, Deserializer, Serialize};

type Map = BTreeMap<String, String>;

/// So many different ones are remembered at a time.
const REMEMBERED: usize = 4096;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Properties(Arc<Map>);

impl Properties {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Goes over to an equal one that was seen lately.
    pub fn share(&mut self) {
        static SEEN: LazyLock<Mutex<HashSet<Arc<Map>>>> = LazyLock::new(Mutex::default);
        let mut seen = SEEN.lock().expect("a reader panicked");
        if let Some(equal) = seen.get(&self.0) {
            self.0 = equal.clone();
            return;
        } else if seen.len() >= REMEMBERED {
            seen.clear();
        }
        seen.insert(self.0.clone());
    }
}

impl Deref for Properties {
    type Target = Map;

    fn deref(&self) -> &Map {
        &self.0
    }
}

impl DerefMut for Properties {
    fn deref_mut(&mut self) -> &mut Map {
        Arc::make_mut(&mut self.0)
    }
}

impl From<Map> for Properties {
    fn from(map: Map) -> Self {
        let mut properties = Self(Arc::new(map));
        properties.share();
        properties
    }
}

impl FromIterator<(String, String)> for Properties {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(entries: I) -> Self {
        Self(Arc::new(Map::from_iter(entries)))
    }
}

impl<'a> IntoIterator for &'a Properties {
    type Item = (&'a String, &'a String);
    type IntoIter = std::collections::btree_map::Iter<'a, String, String>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

impl<'de> Deserialize<'de> for Properties {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Map::deserialize(from).map(Self::from)
    }
}
