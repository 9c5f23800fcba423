//! Finds a row's changes, and follows it to the keys that it had before and since.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use roaring::RoaringTreemap;

use crate::error::{Code, Error, Result};
use crate::inspect::reader::Reader;
use crate::journal::{Event, Window};
use crate::model::{Catalog, Encoding, EventId, Image, KeyDef, Layout, Oid, RowChange, TableDef, Transaction, Value};

/// Each change of key costs a pass over the table's changes.
const KEY_CHANGES: usize = 50;
/// So many rows may have the values that were given in place of a key.
const ROWS: usize = 10;
const NUMERIC: Oid = 1700;

/// Whether two texts are the same value of a type.
type Equality = fn(Encoding, &[u8], &[u8]) -> bool;

/// Finds some columns in the row images of some tables, whatever they were called at the time.
pub struct Locator<'a> {
    catalog: &'a Catalog,
    tables: BTreeSet<Oid>,
    /// Their latest names.
    columns: Vec<(String, Equality)>,
    /// By a layout's address, which the value keeps alive, and the number of table versions from its time on.
    places: BTreeMap<(*const Layout, usize), (Arc<Layout>, Places)>,
}

/// `None` if a column is missing.
type Places = Option<Vec<(usize, Equality)>>;

/// A selected change, with the places of the locator's columns in its images.
struct RowMatch<'a> {
    id: EventId,
    txn: &'a Transaction,
    row: &'a RowChange,
    places: &'a [(usize, Equality)],
    encoding: Encoding,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Onward,
    Back,
}

/// A stretch of a life under one key.
struct Search {
    values: Vec<Value>,
    events: Range<EventId>,
    /// Whether it starts where the row came to this key, or ends where it left it; otherwise it takes any row that had it.
    follows: Option<Direction>,
    /// A deferrable key can be shared for a while. Among these events only the whole image tells the row.
    shared: Option<(Range<EventId>, Image)>,
}

fn without_scale(number: &[u8]) -> &[u8] {
    if !number.contains(&b'.') {
        return number;
    }
    let end = number.iter().rposition(|digit| *digit != b'0');
    end.map_or(number, |end| number[..=end].strip_suffix(b".").unwrap_or(&number[..=end]))
}

impl<'a> Locator<'a> {
    pub fn new(catalog: &'a Catalog, tables: &BTreeSet<Oid>, top: &TableDef, names: &[String]) -> Self {
        let equality = |name: &String| -> Equality {
            match top.column_named(name) {
                Some(column) if column.form.base == NUMERIC => |_, a, b| without_scale(a) == without_scale(b),
                Some(column) if column.type_name.ends_with(".citext") => {
                    |encoding, a, b| encoding.show(a).to_lowercase() == encoding.show(b).to_lowercase()
                }
                _ => |_, a, b| a == b,
            }
        };
        Self {
            catalog,
            tables: tables.clone(),
            columns: names.iter().map(|name| (name.clone(), equality(name))).collect(),
            places: BTreeMap::new(),
        }
    }

    fn places(&mut self, row: &RowChange, id: EventId, txn: &Transaction) -> Option<&[(usize, Equality)]> {
        let catalog = self.catalog;
        let table = Some(row.layout.table).filter(|table| self.tables.contains(table))?;
        let versions = catalog.versions_for_row(table, id, txn.xid);
        let find = || {
            let latest =
                |sent: &str| Some(catalog.column_name(table, versions.first()?.def.column_named(sent)?.number));
            let place = |(name, equality): &(String, Equality)| {
                Some((row.layout.columns.iter().position(|sent| latest(&sent.name).as_ref() == Some(name))?, *equality))
            };
            (row.layout.clone(), self.columns.iter().map(place).collect())
        };
        self.places.entry((Arc::as_ptr(&row.layout), versions.len())).or_insert_with(find).1.as_deref()
    }
}

fn holds(encoding: Encoding, image: &Image, places: &[(usize, Equality)], values: &[Value]) -> bool {
    let same = |((at, equality), value): (&(usize, Equality), &Value)| {
        image[*at].as_ref().zip(value.as_ref()).is_some_and(|(a, b)| equality(encoding, a, b))
    };
    places.iter().zip(values).all(same)
}

/// Copies, which keep no block of the journal in memory.
fn pick(image: &Image, places: &[(usize, Equality)]) -> Vec<Value> {
    places.iter().map(|(at, _)| image[*at].as_deref().map(crate::model::Text::copied)).collect()
}

impl Search {
    /// Whether the row had the key before the change and after it, if the change is the row's.
    fn meets(&mut self, RowMatch { id, row, places, encoding, .. }: &RowMatch) -> Option<(bool, bool)> {
        let [had, has] = [&row.before, &row.after]
            .map(|image| image.as_ref().is_some_and(|image| holds(*encoding, image, places, &self.values)));
        let shared = self.shared.as_mut().filter(|(events, _)| events.contains(id)).map(|(_, image)| image);
        let is_own = match (self.follows, shared) {
            (None, _) => had || has,
            (Some(Direction::Back), Some(image)) if !had => row.after.as_ref() == Some(image),
            (Some(Direction::Back), _) => has,
            (Some(Direction::Onward), Some(image)) => {
                let is_own = row.before.as_ref() == Some(image);
                if is_own && let Some(after) = &row.after {
                    image.clone_from(after);
                }
                is_own
            }
            (Some(Direction::Onward), None) => had,
        };
        is_own.then_some((had, has))
    }

    /// Where the row went with this change, or where it came from.
    fn lead(&self, RowMatch { id, txn, row, places, .. }: &RowMatch, left: bool, key: &KeyDef) -> Option<Self> {
        let (image, events, direction) = match left {
            true => (row.after.as_ref()?, id + 1..EventId::MAX, Direction::Onward),
            false => (row.before.as_ref()?, 0..*id, Direction::Back),
        };
        self.follows.is_none_or(|own| own == direction).then(|| Self {
            values: pick(image, places),
            events,
            follows: Some(direction),
            shared: key.deferrable.then(|| (txn.events.clone(), image.clone())),
        })
    }
}

impl Reader<'_> {
    /// Visits each change that has the locator's columns, until `visit` returns false.
    fn sightings(
        &self,
        locator: &mut Locator,
        events: Range<EventId>,
        mut visit: impl FnMut(&RowMatch) -> bool,
    ) -> Result<()> {
        for entry in self.view.entries(Window {
            tables: Some(locator.tables.clone()),
            events: events.clone(),
            ..Window::default()
        })? {
            let entry = entry?;
            self.check_cancelled()?;
            for event in entry.events() {
                if let (id, Event::Row(row)) = event?
                    && events.contains(&id)
                    && locator.places(&row, id, &entry.txn).is_some_and(|places| {
                        !visit(&RowMatch {
                            id,
                            txn: &entry.txn,
                            row: &row,
                            places,
                            encoding: self.view.catalog().encoding,
                        })
                    })
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// The keys of the rows that have had these values. The locator has their columns first, then the key's.
    pub(super) fn keys_of(&self, locator: &mut Locator, values: &[Value]) -> Result<Vec<Vec<Value>>> {
        let mut keys = BTreeSet::new();
        self.sightings(locator, 0..EventId::MAX, |RowMatch { row, places, encoding, .. }| {
            let (sought, key) = places.split_at(values.len());
            keys.extend(
                row.before
                    .iter()
                    .chain(&row.after)
                    .filter(|image| holds(*encoding, image, sought, values))
                    .map(|image| pick(image, key)),
            );
            keys.len() <= ROWS
        })?;
        if keys.len() > ROWS {
            return Err(Error::usage(Code::BadKey, format!("more than {ROWS} rows have had those values"))
                .hint("name one by its key, or list their changes with `walback export --where`"));
        }
        Ok(keys.into_iter().collect())
    }

    /// The changes under these values and, if they are of the `key`, under those that their rows had before and since.
    /// Returns them with the tables that they were made in.
    pub(super) fn life(
        &mut self,
        locator: &mut Locator,
        values: Vec<Vec<Value>>,
        key: Option<&KeyDef>,
    ) -> Result<(RoaringTreemap, BTreeSet<Oid>)> {
        let mut searches: Vec<_> = values
            .into_iter()
            .map(|values| Search { values, events: 0..EventId::MAX, follows: None, shared: None })
            .collect();
        let mut ids = RoaringTreemap::new();
        let mut homes = BTreeSet::new();
        let mut passes = 0;
        while let Some(mut search) = searches.pop() {
            let mut found = RoaringTreemap::new();
            let mut leads = Vec::new();
            self.sightings(locator, search.events.clone(), |sighting| {
                let Some((had, has)) = search.meets(sighting) else { return true };
                if !had && search.follows == Some(Direction::Back) {
                    // What came before was another row's.
                    (found, leads) = Default::default();
                }
                found.insert(sighting.id);
                homes.insert(sighting.row.layout.table);
                if had != has && leads.len() <= KEY_CHANGES {
                    leads.extend(key.and_then(|key| search.lead(sighting, had, key)));
                }
                has || search.follows != Some(Direction::Onward)
            })?;
            ids |= found;
            passes += leads.len();
            if passes > KEY_CHANGES {
                self.warn([format!("the row is followed through only {KEY_CHANGES} changes of its key")]);
            } else {
                searches.extend(leads);
            }
        }
        Ok((ids, homes))
    }
}
