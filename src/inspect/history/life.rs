//! Finds a row's changes, and follows it to the keys that it had before and since.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use roaring::RoaringTreemap;

use crate::error::{Code, Error, Result};
use crate::inspect::reader::Reader;
use crate::journal::{Entry, Event, Sought, Span, Window, key_hash};
use crate::model::{
    Catalog, ColumnDef, Encoding, EventId, Image, KeyDef, Layout, Oid, RowChange, TableDef, Transaction, Value,
    without_scale,
};

/// Each change of key costs a search of the journal.
const KEY_CHANGES: usize = 50;
/// So many rows may have the values that were given in place of a key.
const ROWS: usize = 10;
/// The memory for transactions that a page would have to read again.
const KEPT_BYTES: u64 = 16 << 20;
const NUMERIC: Oid = 1700;

/// Whether two texts are the same value of a type.
type Equality = fn(Encoding, &[u8], &[u8]) -> bool;

/// Finds some columns in the row images of some tables, whatever they were called at the time.
pub struct Locator<'a> {
    catalog: &'a Catalog,
    tables: BTreeSet<Oid>,
    /// Their latest names.
    columns: Vec<(String, Equality)>,
    /// A journal's list of keys cannot tell which are equal.
    ignores_case: bool,
    /// By a layout's address, which the value keeps alive, and the number of table versions from its time on.
    places: BTreeMap<(*const Layout, usize), (Arc<Layout>, Places)>,
}

/// `None` if a column is missing.
type Places = Option<Vec<(usize, Equality)>>;

/// A selected change, with the places of the locator's columns in its images.
struct RowMatch<'a> {
    id: EventId,
    entry: &'a Entry,
    row: &'a RowChange,
    places: &'a [(usize, Equality)],
    encoding: Encoding,
}

/// A row's changes.
#[derive(Default)]
pub struct Life {
    pub ids: RoaringTreemap,
    /// The tables that they were made in.
    pub homes: BTreeSet<Oid>,
    /// The first of their transactions that were found, by the first event of each.
    pub kept: BTreeMap<EventId, Entry>,
    kept_bytes: u64,
}

impl Life {
    fn note(&mut self, RowMatch { entry, row, .. }: &RowMatch) {
        self.homes.insert(row.layout.table);
        if self.kept_bytes < KEPT_BYTES {
            self.kept_bytes += entry.weight_after(None);
            self.kept.insert(entry.txn.events.start, (*entry).clone());
        }
    }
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

impl<'a> Locator<'a> {
    pub fn new(catalog: &'a Catalog, tables: &BTreeSet<Oid>, top: &TableDef, names: &[String]) -> Self {
        let is_citext = |column: &ColumnDef| column.type_name.ends_with(".citext");
        let equality = |name: &String| -> Equality {
            match top.column_named(name) {
                Some(column) if column.form.base == NUMERIC => |_, a, b| without_scale(a) == without_scale(b),
                Some(column) if is_citext(column) => {
                    |encoding, a, b| encoding.show(a).to_lowercase() == encoding.show(b).to_lowercase()
                }
                _ => |_, a, b| a == b,
            }
        };
        Self {
            catalog,
            tables: tables.clone(),
            columns: names.iter().map(|name| (name.clone(), equality(name))).collect(),
            ignores_case: names.iter().filter_map(|name| top.column_named(name)).any(is_citext),
            places: BTreeMap::new(),
        }
    }

    fn sought<'k>(&self, table: Oid, span: &Span, keys: Option<&'k BTreeSet<u64>>) -> Sought<'k> {
        if !self.tables.contains(&table) {
            return Sought::Nothing;
        }
        let then = self.catalog.versions_from(table, span.events.start).first();
        let name_then = |(latest, _): &(String, Equality)| {
            let is_it = |column: &&ColumnDef| self.catalog.column_name(table, column.number) == *latest;
            Some(then?.def.columns.iter().find(is_it)?.name.clone())
        };
        match self.columns.iter().map(name_then).collect::<Option<_>>().zip(keys) {
            Some((names, keys)) if !self.ignores_case => Sought::Keys(names, keys),
            _ => Sought::Everything,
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
    fn lead(&self, RowMatch { id, entry, row, places, .. }: &RowMatch, left: bool, key: &KeyDef) -> Option<Self> {
        let (image, events, direction) = match left {
            true => (row.after.as_ref()?, id + 1..EventId::MAX, Direction::Onward),
            false => (row.before.as_ref()?, 0..*id, Direction::Back),
        };
        self.follows.is_none_or(|own| own == direction).then(|| Self {
            values: pick(image, places),
            events,
            follows: Some(direction),
            shared: key.deferrable.then(|| (entry.txn.events.clone(), image.clone())),
        })
    }
}

impl Reader<'_> {
    /// Visits the changes that have the locator's columns, until `visit` returns false. It may leave out those in which
    /// their values have none of the hashes in `keys`.
    fn sightings(
        &self,
        locator: &mut Locator,
        (events, keys): (Range<EventId>, Option<&BTreeSet<u64>>),
        mut visit: impl FnMut(&RowMatch) -> bool,
    ) -> Result<()> {
        let window = Window { tables: Some(locator.tables.clone()), events: events.clone(), ..Window::default() };
        let (tables, encoding) = (locator.tables.clone(), self.view.catalog().encoding);
        for span in self.view.spans(&window)? {
            let span = span?;
            self.check_cancelled()?;
            if !self.view.may_hold(&span, |table| locator.sought(table, &span, keys))? {
                continue;
            }
            for entry in self.view.read(&span, &window)? {
                let txn = &*entry.txn;
                for event in entry.events_of(|table| tables.contains(&table)) {
                    if let (id, Event::Row(row)) = &event?
                        && events.contains(id)
                        && let Some(places) = locator.places(row, *id, txn)
                        && !visit(&RowMatch { id: *id, entry: &entry, row, places, encoding })
                    {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    /// The keys of the rows that have had these values. The locator has their columns first, then the key's.
    pub(super) fn keys_of(&self, locator: &mut Locator, values: &[Value]) -> Result<Vec<Vec<Value>>> {
        let mut keys = BTreeSet::new();
        self.sightings(locator, (0..EventId::MAX, None), |RowMatch { row, places, encoding, .. }| {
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
    pub(super) fn life(
        &mut self,
        locator: &mut Locator,
        values: Vec<Vec<Value>>,
        key: Option<&KeyDef>,
    ) -> Result<Life> {
        let mut searches: Vec<_> = values
            .into_iter()
            .map(|values| Search { values, events: 0..EventId::MAX, follows: None, shared: None })
            .collect();
        let mut life = Life::default();
        let mut passes = 0;
        while let Some(mut search) = searches.pop() {
            let mut found = RoaringTreemap::new();
            let mut leads = Vec::new();
            let sought = [key_hash(&search.values)].into();
            self.sightings(locator, (search.events.clone(), Some(&sought)), |sighting| {
                let Some((had, has)) = search.meets(sighting) else { return true };
                if !had && search.follows == Some(Direction::Back) {
                    // What came before was another row's.
                    (found, leads) = Default::default();
                }
                found.insert(sighting.id);
                life.note(sighting);
                if had != has && leads.len() <= KEY_CHANGES {
                    leads.extend(key.and_then(|key| search.lead(sighting, had, key)));
                }
                has || search.follows != Some(Direction::Onward)
            })?;
            life.ids |= found;
            passes += leads.len();
            if passes > KEY_CHANGES {
                self.warn([format!("the row is followed through only {KEY_CHANGES} changes of its key")]);
            } else {
                searches.extend(leads);
            }
        }
        Ok(life)
    }
}
