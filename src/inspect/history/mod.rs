//! One row's life: its changes under every key that it has had, and the commands that reached it unseen.

mod key;
mod life;

use std::collections::{BTreeMap, BTreeSet};

use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::log::{Change, PAGE_BYTES, read_cursor, weight};
use super::reader::Reader;
use crate::error::{Code, Error, Result};
use crate::jobs::Values;
use crate::journal::{Entry, Event, Window};
use crate::model::sql::literal;
use crate::model::{Catalog, EventId, Note, Oid, Op, TableDef, Value, any_within, name, words};
use crate::select::{Selection, resolve_tables};
use life::{Life, Locator};

pub struct RowRequest {
    pub table: String,
    pub key: Vec<String>,
    pub newest_first: bool,
    pub cursor: Option<String>,
    pub limit: usize,
}

/// A table and a key as they were understood.
pub struct NamedRow {
    /// With its partitions and children, and those that have had its name.
    pub tables: BTreeSet<Oid>,
    pub top: std::sync::Arc<TableDef>,
    /// The latest names of some columns, and their values as the server spells them.
    pub names: Vec<String>,
    pub values: Vec<Value>,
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

/// A row is not followed through a command that gives these columns other values, or another spelling.
fn respellings(catalog: &Catalog, tables: &BTreeSet<Oid>, names: &[String]) -> BTreeSet<String> {
    let mut warnings = BTreeSet::new();
    for pair in tables.iter().flat_map(|table| catalog.versions(*table).windows(2)) {
        let respelled = pair[1].respelled(&pair[0]).map(|old| catalog.column_name(pair[1].def.oid, old.number));
        warnings.extend(respelled.filter(|name| names.contains(name)).map(|name| {
            format!(
                "transaction {} may have changed the values of {name} or their spelling; the row's earlier changes are under the value that it had then",
                pair[1].xid
            )
        }));
    }
    warnings
}

/// Takes events in any order, and never holds more than its page does.
struct PageDraft<'a> {
    request: &'a RowRequest,
    /// By their places, each with its weight.
    events: BTreeMap<u64, (usize, Option<RowEvent>)>,
    /// The first place that is past its end.
    next: Option<u64>,
}

impl PageDraft<'_> {
    /// An event's place in the order that was asked for, and the other way round.
    fn place(&self, id: EventId) -> u64 {
        if self.request.newest_first { EventId::MAX - id } else { id }
    }

    fn offer(&mut self, id: EventId, weight: usize, event: impl FnOnce() -> RowEvent) {
        let place = self.place(id);
        if self.next.is_some_and(|next| next < place) {
            return;
        }
        self.events.insert(place, (weight, None));
        let mut bytes = 0;
        let past = self.events.iter().enumerate().find(|(at, (_, (weight, _)))| {
            let is_full = *at >= self.request.limit || bytes >= PAGE_BYTES;
            bytes += weight;
            is_full
        });
        if let Some(next) = past.map(|(_, (place, _))| *place) {
            self.events.split_off(&next);
            self.next = Some(next);
        }
        self.events.entry(place).and_modify(|(_, own)| *own = Some(event()));
    }
}

impl Reader<'_> {
    pub fn named_row(&self, table: &str, typed: &[String]) -> Result<NamedRow> {
        let catalog = self.view.catalog();
        let tables = resolve_tables(catalog, table)?;
        let last = |table: &Oid| catalog.versions(*table).last();
        let tops: Vec<_> = tables
            .iter()
            .filter_map(last)
            .filter(|top| !top.def.parents.iter().any(|parent| tables.contains(parent)))
            .collect();
        let meant = resolve_tables(&catalog.present(), table).unwrap_or_default();
        let top =
            &tops.iter().max_by_key(|top| (meant.contains(&top.def.oid), top.since)).expect("a table was found").def;
        if name::has_wildcard(&name::parts(table).unwrap_or_default()) && tops.len() > 1 {
            return Err(Error::usage(Code::AmbiguousTable, format!("{table} names several tables")).hint("name one"));
        }
        let columns: Vec<_> = catalog
            .versions(top.oid)
            .iter()
            .rev()
            .flat_map(|version| &version.def.columns)
            .filter(|column| !column.generated)
            .collect();
        let typed = key::read(top, &columns, typed)?;
        let names: Vec<String> = typed.iter().map(|(column, _)| catalog.column_name(top.oid, column.number)).collect();
        let converter = self.converter();
        // The journal has the server's spelling of a value, which for a UUID or a time may not be the one typed.
        let spelled = |(column, value): &(&crate::model::ColumnDef, String)| {
            let plain = ["text", "character varying"].iter().any(|name| column.type_name.starts_with(name));
            let asks = self.freshness.current && !plain && column.form.base < 16384;
            match asks.then(|| {
                converter.evaluate(&literal(value), &column.type_name, catalog.objects.owner(top.oid, u64::MAX))
            }) {
                Some(Ok(None)) if column.type_id == column.form.base => {
                    Err(Error::usage(Code::BadKey, format!("{value:?} is not a value of {}", column.name))
                        .hint(format!("its type is {}; for another column, write COLUMN=VALUE", column.type_name)))
                }
                Some(Ok(Some(spelled))) => Ok(spelled),
                _ => Ok(Some(catalog.encoding.value(value))),
            }
        };
        let values: Vec<Value> = typed.iter().map(spelled).collect::<Result<_>>()?;
        Ok(NamedRow { top: top.clone(), tables, names, values })
    }

    pub fn history(&mut self, request: &RowRequest) -> Result<RowHistory> {
        self.summary_filter((&Selection { table: vec![request.table.clone()], ..Selection::default() }, &[]))?;
        let view = self.view.clone();
        let catalog = view.catalog();
        let NamedRow { tables, ref top, names, values } = self.named_row(&request.table, &request.key)?;
        let key = names
            .iter()
            .zip(&values)
            .map(|(name, value)| (name.clone(), catalog.encoding.text(value).into()))
            .collect();
        let own_key: Vec<String> =
            top.key.iter().flat_map(|key| &key.columns).map(|number| catalog.column_name(top.oid, *number)).collect();
        self.warn(respellings(catalog, &tables, &[&names[..], &own_key].concat()));
        let locator = |names: &[String]| Locator::new(catalog, &tables, top, names);
        let mut keys = vec![values];
        if !own_key.is_empty() && own_key != names {
            keys = self.keys_of(&mut locator(&[&names[..], &own_key].concat()), &keys[0])?;
        }
        let Life { mut ids, homes, kept, .. } =
            self.life(&mut locator(if own_key.is_empty() { &names } else { &own_key }), keys, top.key.as_ref())?;
        // A command on another partition never reached it.
        let tables = if homes.is_empty() { tables } else { homes };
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
        self.fill(&mut history, &tables, (ids, kept), request).map(|()| history)
    }

    fn fill(
        &self,
        history: &mut RowHistory,
        tables: &BTreeSet<Oid>,
        (mut ids, mut kept): (RoaringTreemap, BTreeMap<EventId, Entry>),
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
        let catalog = self.view.catalog();
        let mut page = PageDraft { request, events: BTreeMap::new(), next: None };
        kept.retain(|_, entry| any_within(&wanted, &entry.txn.events));
        let mut unread = wanted.clone();
        kept.values().for_each(|entry| _ = unread.remove_range(entry.txn.events.clone()));
        for entry in kept.into_values().map(Ok).chain(self.view.holders(&unread)?) {
            let entry = entry?;
            let txn = &entry.txn;
            for event in entry.events() {
                match event? {
                    (id, Event::Row(row)) if wanted.contains(id) => {
                        page.offer(id, weight(&row), || RowEvent { change: self.change(txn, id, &row), command: None })
                    }
                    _ => {}
                }
            }
            for (id, note) in txn.notes.iter().filter(|(id, _)| wanted.contains(*id)) {
                let Some((table, op, effect)) = command(catalog, tables, *id, note) else { continue };
                let by = txn.known_author().as_deref().cloned();
                let table = catalog.name(table);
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
                page.offer(*id, 0, || RowEvent { change, command: Some(effect) });
            }
        }
        history.next_cursor = page.next.map(|place| page.place(place).to_string());
        history.items = page.events.into_values().filter_map(|(_, event)| event).collect();
        Ok(())
    }
}
