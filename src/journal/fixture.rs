//! A small journal written by hand, for the tests of modules that reach no server.
//!
//! It starts with the tables `account` and `note`, each with the key `id` and the columns `name` and `balance`. The
//! transactions that a test adds have the xids 1, 2, 3 and so on, and commit at 00:01, 00:02 UTC on 1 January 2026.

use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::json;

use super::{DataDir, Identity, Journal, View, Writer};
use crate::model::{Image, Layout, LayoutColumn, Lsn, Note, Oid, RowChange, SchemaChange, TableDef, Xid};

const TABLES: [(Oid, &str); 2] = [(100, "account"), (200, "note")];
const COLUMNS: [(&str, Oid, &str); 3] = [("id", 23, "integer"), ("name", 25, "text"), ("balance", 23, "integer")];

pub struct Fixture {
    journal: Arc<Journal>,
    writer: Writer,
    next_xid: u64,
    pub dir: tempfile::TempDir,
}

pub fn identity() -> Identity {
    let (id, system, database_oid, database, slot, start_lsn, start_time) = Default::default();
    Identity { format: 1, timeline: 1, id, system, database_oid, database, slot, start_lsn, start_time, encoding: None }
}

/// From values with spaces between. `None` for no values.
pub fn image(values: &str) -> Option<Image> {
    let image: Image = values.split_whitespace().map(|value| Some(value.to_owned().into())).collect();
    if image.is_empty() { None } else { Some(image) }
}

fn table((oid, name): (Oid, &str)) -> Arc<TableDef> {
    let column = |(number, (name, type_id, type_name)): (i16, (&str, Oid, &str))| {
        json!({
            "number": number, "name": name, "type_id": type_id, "type_name": type_name, "stamp": type_name,
            "form": {"base": type_id, "label": false, "labels": false},
            "not_null": false, "type_facts": [], "generated": false,
        })
    };
    let def = json!({
        "oid": oid, "root": oid, "schema": "public", "name": name, "membership": oid,
        "partitioned": false, "parents": [], "partition_columns": [], "cascades": [],
        "columns": (1..).zip(COLUMNS).map(column).collect::<Vec<_>>(),
        "key": {"index": oid + 1, "columns": [1], "deferrable": false},
    });
    serde_json::from_value(def).unwrap()
}

/// From `TABLE: BEFORE -> AFTER`. The table is `account` unless one is named.
fn row_change(text: &str) -> RowChange {
    let (name, images) = text.split_once(':').unwrap_or(("account", text));
    let (table, name) = TABLES.into_iter().find(|(_, known)| *known == name.trim()).unwrap();
    let (before, after) = images.split_once("->").unwrap();
    let columns = COLUMNS.map(|(name, type_id, _)| LayoutColumn { name: name.into(), type_id }).to_vec();
    let layout = Layout { table, schema: "public".into(), name: name.into(), full: true, doubtful: vec![], columns };
    RowChange { layout: Arc::new(layout), before: image(before), after: image(after) }
}

impl Fixture {
    /// `start` may describe further objects that are there from the beginning.
    pub fn new(start: SchemaChange) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (journal, writer) = Journal::open(&DataDir::at(dir.path()), identity()).unwrap();
        let mut fixture = Self { journal, writer, next_xid: 0, dir };
        fixture.schema_change(SchemaChange { tables: TABLES.map(table).to_vec(), ..start });
        fixture
    }

    /// Each transaction is a list of row changes with semicolons between.
    pub fn of_rows(transactions: &[&str]) -> Self {
        let mut fixture = Self::new(SchemaChange::default());
        for changes in transactions {
            fixture.transaction(|writer| changes.split(';').for_each(|text| writer.row(&row_change(text)).unwrap()));
        }
        fixture
    }

    pub fn schema_change(&mut self, change: SchemaChange) {
        self.transaction(|writer| writer.note(Note::Schema(Box::new(change))));
    }

    fn transaction(&mut self, write: impl FnOnce(&mut Writer)) {
        let xid = self.next_xid;
        let lsn = 0x100 * (xid + 1);
        let midnight: DateTime<Utc> = "2026-01-01T00:00:00Z".parse().unwrap();
        self.writer.begin(Xid(xid), Lsn(lsn), midnight + TimeDelta::minutes(xid as i64)).unwrap();
        write(&mut self.writer);
        self.writer.commit(Lsn(lsn + 8)).unwrap();
        self.writer.sync().unwrap();
        self.next_xid += 1;
    }

    pub fn seal(&mut self) {
        self.journal.seal_soon(&self.view());
        self.writer.seal_if_due().unwrap();
    }

    pub fn view(&self) -> View {
        self.journal.view()
    }
}
