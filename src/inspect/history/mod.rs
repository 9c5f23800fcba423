//! One row's life: its changes under every key that it has had, and the commands that reached it unseen.

mod key;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::log::{Change, PAGE_BYTES, read_cursor, weight};
use super::reader::Reader;
use crate::error::{Error, Result};
use crate::journal::{Event, Window};
use crate::model::{
    Catalog, EventId, Image, Layout, Note, Oid, Op, RowChange, TableDef, Transaction, Value, any_within, name, text,
    words,
};
use crate::plan::{Selection, resolve_tables};
use crate::recover::Values;

/// Each change of key costs a pass over the table's changes.
const KEY_CHANGES: usize = 50;

pub struct RowRequest {
    pub table: String,
    pub key: Vec<String>,
    pub newest_first: bool,
    pub cursor: Option<String>,
    pub limit: usize,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RowEvent {
    #[serde(flatten)]
    pub change: Change,
    /// For `truncate` and `ddl`, what it did to every row that the table had.
    pub command: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RowHistory {
    pub table: String,
    /// As it was understood.
    #[schema(value_type = Object)]
    pub key: Values,
    /// Of all pages.
    pub total: u64,
    pub items: Vec<RowEvent>,
    pub next_cursor: Option<String>,
}

/// Finds some columns in the row images of some tables, whatever they were called at the time.
struct Locator<'a> {
    catalog: &'a Catalog,
    tables: BTreeSet<Oid>,
    /// Their latest names.
    names: Vec<String>,
    places: BTreeMap<(*const Layout, usize), Option<Vec<usize>>>,
    /// Keeps those addresses alive.
    layouts: Vec<Arc<Layout>>,
}

impl Locator<'_> {
    fn places(&mut self, row: &RowChange, id: EventId, txn: &Transaction) -> Option<&[usize]> {
        let (catalog, table) = (self.catalog, Some(row.layout.table).filter(|table| self.tables.contains(table))?);
        let versions = catalog.versions_for_row(table, id, txn.xid);
        let find = || {
            self.layouts.push(row.layout.clone());
            let latest =
                |sent: &str| Some(catalog.column_name(table, versions.first()?.def.column_named(sent)?.number));
            let place =
                |name: &String| row.layout.columns.iter().position(|sent| latest(&sent.name).as_ref() == Some(name));
            self.names.iter().map(place).collect()
        };
        self.places.entry((Arc::as_ptr(&row.layout), versions.len())).or_insert_with(find).as_deref()
    }
}

/// A stretch of a life under one key.
struct Search {
    values: Vec<Value>,
    events: Range<EventId>,
    /// Whether it starts where the row came to this key, or ends where it left it; otherwise it takes any row that had it.
    follows: Option<Direction>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Onward,
    Back,
}

/// The effect of a command on every row of these tables.
fn command(catalog: &Catalog, tables: &BTreeSet<Oid>, id: EventId, note: &Note) -> Option<(Oid, Op, String)> {
    match note {
        Note::Truncate(table) if tables.contains(table) => Some((*table, Op::Truncate, "TRUNCATE".into())),
        Note::Schema(change) => change.touched().filter(|table| tables.contains(table)).find_map(|table| {
            let [old, new] = catalog.versions(table).windows(2).find(|pair| pair[1].since == id)? else { return None };
            let effect = |column: &crate::model::ColumnDef| match new.def.column(column.number) {
                None => Some(format!("dropped the column {}", column.name)),
                Some(now) => {
                    new.rewrite_of(column.number).map(|_| format!("converted {} to {}", column.name, now.type_name))
                }
            };
            let effects = if new.dropped {
                "dropped the table".into()
            } else {
                words::list(old.def.columns.iter().filter_map(effect))
            };
            (!effects.is_empty()).then_some((table, Op::Ddl, effects))
        }),
        _ => None,
    }
}

impl Reader<'_> {
    pub fn history(&mut self, request: &RowRequest) -> Result<RowHistory> {
        self.sieve((&Selection { table: vec![request.table.clone()], ..Selection::default() }, &[]))?;
        let view = self.view.clone();
        let (catalog, tables) = (view.catalog(), resolve_tables(view.catalog(), &request.table)?);
        let last = |table: &Oid| catalog.versions(*table).last();
        let tops: Vec<_> = tables
            .iter()
            .filter_map(last)
            .filter(|top| !top.def.parents.iter().any(|parent| tables.contains(parent)))
            .collect();
        let top: &TableDef = &tops.iter().max_by_key(|top| (!top.dropped, top.since)).expect("a table was found").def;
        if name::has_wildcard(&name::parts(&request.table).unwrap_or_default()) && tops.len() > 1 {
            return Err(
                Error::usage("ambiguous_table", format!("{} names several tables", request.table)).hint("name one")
            );
        }
        let columns: Vec<_> = catalog
            .versions(top.oid)
            .iter()
            .rev()
            .flat_map(|version| &version.def.columns)
            .filter(|column| !column.generated)
            .collect();
        let typed = key::read(top, &columns, &request.key)?;
        let names: Vec<String> = typed.iter().map(|(column, _)| catalog.column_name(top.oid, column.number)).collect();
        let converter = self.converter();
        // The journal has the server's spelling of a value, which for a UUID or a time may not be the one typed.
        let spelled = |(column, value): &(&crate::model::ColumnDef, String)| {
            let plain = ["text", "character varying"].iter().any(|name| column.type_name.starts_with(name));
            let asks = self.freshness.current && !plain && column.form.base < 16384;
            match asks.then(|| converter.evaluate(&name::literal(value), &column.type_name)) {
                Some(Ok(None)) if column.type_id == column.form.base => {
                    Err(Error::usage("bad_key", format!("{value:?} is not a value of {}", column.name))
                        .hint(format!("its type is {}; for another column, write COLUMN=VALUE", column.type_name)))
                }
                Some(Ok(Some(spelled))) => Ok(spelled),
                _ => Ok(Some(value.clone().into())),
            }
        };
        let values: Vec<Value> = typed.iter().map(spelled).collect::<Result<_>>()?;
        let key = names.iter().zip(&values).map(|(name, value)| (name.clone(), text(value).into())).collect();
        let own_key: Vec<String> =
            top.key.iter().flat_map(|key| &key.columns).map(|number| catalog.column_name(top.oid, *number)).collect();
        let locator = |names: &[String]| Locator {
            catalog,
            tables: tables.clone(),
            names: names.to_vec(),
            places: BTreeMap::new(),
            layouts: Vec::new(),
        };
        let mut keys = vec![values];
        if !own_key.is_empty() && own_key != names {
            keys = self.keys_of(&mut locator(&[&names[..], &own_key].concat()), &keys[0])?;
        }
        let mut ids =
            self.life(&mut locator(if own_key.is_empty() { &names } else { &own_key }), keys, !own_key.is_empty())?;
        let has_commands = |span: &crate::journal::Span| {
            span.activity.work.keys().any(|work| work.op >= Op::Truncate && tables.contains(&work.table))
        };
        for entry in view.entries_where(Window { tables: Some(tables.clone()), ..Window::default() }, has_commands)? {
            ids.extend(
                entry?
                    .txn
                    .notes
                    .iter()
                    .filter(|(id, note)| command(catalog, &tables, *id, note).is_some())
                    .map(|(id, _)| *id),
            );
        }
        let mut history =
            RowHistory { table: top.qualified(), key, total: ids.len(), items: Vec::new(), next_cursor: None };
        self.fill(&mut history, &tables, ids, request).map(|()| history)
    }

    /// Visits each change that has the locator's columns, with their places, until `visit` returns false.
    fn rows_of(
        &self,
        locator: &mut Locator,
        events: Range<EventId>,
        mut visit: impl FnMut(EventId, &RowChange, &[usize]) -> bool,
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
                    && locator.places(&row, id, &entry.txn).is_some_and(|places| !visit(id, &row, places))
                {
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// The keys of the rows that have had these values. The locator has their columns first, then the key's.
    fn keys_of(&self, locator: &mut Locator, values: &[Value]) -> Result<Vec<Vec<Value>>> {
        const MOST: usize = 10;
        let mut keys = BTreeSet::new();
        self.rows_of(locator, 0..EventId::MAX, |_, row, places| {
            let (sought, key) = places.split_at(values.len());
            keys.extend(
                row.before
                    .iter()
                    .chain(&row.after)
                    .filter(|image| holds(image, sought, values))
                    .map(|image| pick(image, key)),
            );
            keys.len() <= MOST
        })?;
        if keys.len() > MOST {
            return Err(Error::usage("bad_key", format!("more than {MOST} rows have had those values"))
                .hint("name one by its key, or list their changes with `walback export --where`"));
        }
        Ok(keys.into_iter().collect())
    }

    /// The changes under these keys and, if `follows`, under those that their rows had before and since.
    fn life(&mut self, locator: &mut Locator, keys: Vec<Vec<Value>>, follows: bool) -> Result<RoaringTreemap> {
        let mut searches: Vec<_> =
            keys.into_iter().map(|values| Search { values, events: 0..EventId::MAX, follows: None }).collect();
        let (mut ids, mut passes) = (RoaringTreemap::new(), 0);
        while let Some(search) = searches.pop() {
            let (mut found, mut leads) = (RoaringTreemap::new(), Vec::new());
            self.rows_of(locator, search.events.clone(), |id, row, places| {
                let [had, has] = [&row.before, &row.after]
                    .map(|image| image.as_ref().is_some_and(|image| holds(image, places, &search.values)));
                if !had && !has {
                    return true;
                } else if !had && search.follows == Some(Direction::Back) {
                    // What came before was another row's.
                    (found, leads) = Default::default();
                }
                found.insert(id);
                let lead = match (had, &row.before, &row.after) {
                    _ if had == has || !follows || leads.len() > KEY_CHANGES => None,
                    (true, _, Some(after)) => Some((after, id + 1..EventId::MAX, Direction::Onward)),
                    (false, Some(before), _) => Some((before, 0..id, Direction::Back)),
                    _ => None,
                };
                let lead = lead.filter(|(.., direction)| search.follows.is_none_or(|own| own == *direction));
                leads.extend(lead.map(|(image, events, direction)| Search {
                    values: pick(image, places),
                    events,
                    follows: Some(direction),
                }));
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
        Ok(ids)
    }

    fn fill(
        &self,
        history: &mut RowHistory,
        tables: &BTreeSet<Oid>,
        mut ids: RoaringTreemap,
        request: &RowRequest,
    ) -> Result<()> {
        match read_cursor(request.cursor.as_deref())? {
            Some(first) if request.newest_first => ids.remove_range(first.saturating_add(1)..),
            first => ids.remove_range(..first.unwrap_or(0)),
        };
        let wanted: RoaringTreemap = if request.newest_first {
            ids.iter().rev().take(request.limit + 1).collect()
        } else {
            ids.iter().take(request.limit + 1).collect()
        };
        let events = wanted.min().unwrap_or(0)..wanted.max().map_or(0, |last| last + 1);
        let (catalog, mut found) = (self.view.catalog(), Vec::new());
        for entry in
            self.view.entries_where(Window { events, ..Window::default() }, |span| any_within(&wanted, &span.events))?
        {
            let entry = entry?;
            let txn = &entry.txn;
            for event in entry.events().take_while(|_| any_within(&wanted, &txn.events)) {
                match event? {
                    (id, Event::Row(row)) if wanted.contains(id) => {
                        found.push((id, weight(&row), RowEvent { change: self.change(txn, id, &row), command: None }))
                    }
                    _ => {}
                }
            }
            for (id, note) in txn.notes.iter().filter(|(id, _)| wanted.contains(*id)) {
                let Some((table, op, effect)) = command(catalog, tables, *id, note) else { continue };
                let (by, table) = (txn.known_author().as_deref().cloned(), catalog.name(table));
                let change = Change {
                    xid: txn.xid,
                    lsn: txn.lsn,
                    time: txn.time,
                    table,
                    op,
                    by,
                    key_columns: Vec::new(),
                    before: None,
                    after: None,
                };
                found.push((*id, 0, RowEvent { change, command: Some(effect) }));
            }
        }
        found.sort_by_key(|(id, ..)| if request.newest_first { EventId::MAX - id } else { *id });
        let mut bytes = 0;
        for (id, weight, event) in found {
            if history.items.len() >= request.limit || bytes >= PAGE_BYTES {
                history.next_cursor = Some(id.to_string());
                break;
            }
            bytes += weight;
            history.items.push(event);
        }
        Ok(())
    }
}

fn holds(image: &Image, places: &[usize], values: &[Value]) -> bool {
    places.iter().zip(values).all(|(at, value)| image[*at] == *value)
}

/// Copies, which keep no block of the journal in memory.
fn pick(image: &Image, places: &[usize]) -> Vec<Value> {
    places.iter().map(|at| image[*at].as_deref().map(bytes::Bytes::copy_from_slice)).collect()
}
