//! Signs that some work also wrote what the journal does not hold.

use std::collections::BTreeSet;

use crate::error::Result;
use crate::journal::{Event, View, Window};
use crate::model::{
    ChangeSet, ColumnDef, EventId, FIRST_USER_OID, Note, OID_TYPE, Oid, Op, SentRow, TableDef, Triggers, any_within,
    ascii, words,
};

const OID_ARRAY_TYPE: Oid = 1028;

/// The extension's domain, or an array of it.
fn is_lo(column: &ColumnDef) -> bool {
    column.type_id >= FIRST_USER_OID && column.type_name.trim_end_matches("[]").rsplit('.').next() == Some("lo")
}

fn oid_columns(table: &TableDef) -> impl Iterator<Item = &ColumnDef> {
    table.columns.iter().filter(|column| [OID_TYPE, OID_ARRAY_TYPE].contains(&column.form.base) || is_lo(column))
}

/// Names the columns in which the events that are meant touch a reference to a large object. Logical decoding sends nothing
/// of those, not even that one was written.
pub fn large_objects(view: &View, window: Window, is_meant: impl Fn(EventId, Oid) -> bool) -> Result<Option<String>> {
    let catalog = view.catalog();
    let has_column = catalog.all().flatten().filter(|version| oid_columns(&version.def).next().is_some());
    let tables: BTreeSet<Oid> = has_column.map(|version| version.def.oid).collect();
    let mut columns = BTreeSet::new();
    for entry in
        view.entries(Window { tables: Some(tables.clone()), ..window.clone() })?.take_while(|_| !tables.is_empty())
    {
        let entry = entry?;
        for event in entry.events().take_while(|_| entry.txn.tables().any(|table| tables.contains(&table))) {
            let (id, Event::Row(change)) = event? else { continue };
            let Some(row) = SentRow::new(catalog, id, &change).filter(|_| is_meant(id, change.layout.table)) else {
                continue;
            };
            for column in oid_columns(row.top) {
                let texts: Vec<String> = row
                    .images()
                    .filter_map(|image| ascii(row.value(image, column.number)?).map(str::to_owned))
                    .collect();
                let mut values =
                    texts.iter().flat_map(|text| text.split(['{', ',', '}'])).filter_map(|oid| oid.parse::<Oid>().ok());
                if values.any(|oid| (oid >= FIRST_USER_OID || is_lo(column)) && catalog.versions(oid).is_empty()) {
                    columns.insert(format!("{}.{}", row.top.qualified(), column.name));
                }
            }
        }
        for (id, note) in &entry.txn.notes {
            if let Note::Truncate(table) = note
                && let Some(def) = catalog.def_at(*table, *id).filter(|_| is_meant(*id, *table))
            {
                columns.extend(oid_columns(def).map(|column| format!("{}.{}", def.qualified(), column.name)));
            }
        }
    }
    for pair in catalog.all().flat_map(|versions| versions.windows(2)) {
        let (old, new) = (&pair[0].def, &pair[1]);
        let is_within = window.events.contains(&new.since) && window.times.contains(&new.time);
        let dropped =
            oid_columns(old).filter(|column| is_within && (new.dropped || new.def.column(column.number).is_none()));
        columns.extend(
            dropped
                .filter(|_| is_meant(new.since, old.oid))
                .map(|column| format!("{}.{}", old.qualified(), column.name)),
        );
    }
    Ok((!columns.is_empty())
        .then(|| format!("a large object is not journaled, and the rows refer to some in {}", words::list(columns))))
}

/// Names a foreign key's action or a trigger through which the changes may have written an unprotected table.
pub fn writer_of(view: &View, changes: &ChangeSet, unprotected: &TableDef) -> Result<Option<String>> {
    let (catalog, ids, triggers) = (view.catalog(), changes.ids(), Triggers::default());
    let Some((first, last)) = ids.min().zip(ids.max()) else { return Ok(None) };
    let mut references = catalog.references_at(first);
    references.retain(|reference| reference.child == unprotected.root && reference.has_action);
    for entry in view.entries(Window { events: first..last + 1, ..Window::default() })? {
        let txn = entry?.txn;
        let truncated = txn.truncated().map(|table| (table, Op::Delete));
        let rows = txn
            .counts
            .iter()
            .flat_map(|(table, counts)| counts.by_op().into_iter().filter(|(_, n)| *n > 0).map(|(op, _)| (*table, op)));
        for (table, op) in rows.chain(truncated).take_while(|_| any_within(&ids, &txn.events)) {
            let is_parent = references.iter().any(|reference| reference.parent == catalog.root_at(table, first));
            let mut own = triggers.of(catalog, table, txn.events.start).into_iter();
            if is_parent && op == Op::Delete {
                return Ok(Some(format!("its foreign key to {}", catalog.name(table))));
            } else if let Some(trigger) =
                own.find(|own| own.1.fires_on(op) && own.1.writes(unprotected).next().is_some())
            {
                return Ok(Some(trigger.0.clone()));
            }
        }
    }
    Ok(None)
}
