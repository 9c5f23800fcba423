//! Gives each catalog row to the object that it is about, without the columns that no proof compares.
//!
//! A row that the describer has no object for goes to its unit, so that what the model lacks still shows.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::classes::{Class, class_of};
use crate::model::{CatalogRow, ObjectId, ObjectKind, Oid, SchemaChange, Writers};

/// OIDs below this are the same in every server.
const FIRST_UNSTABLE_OID: Oid = 10_000;
/// A longer value is kept as its hash.
const LONGEST_VALUE: usize = 60;

impl CatalogRow {
    fn text(&self, column: &str) -> &str {
        self.columns.get(column).and_then(Value::as_str).unwrap_or_default()
    }

    /// The server writes an OID as a string, and other numbers as numbers.
    fn number(&self, column: &str) -> i64 {
        self.columns
            .get(column)
            .and_then(|value| value.as_i64().or_else(|| value.as_str()?.parse().ok()))
            .unwrap_or_default()
    }

    fn address(&self, [class, id, part]: [&str; 3]) -> ObjectId {
        ObjectId(self.number(class) as Oid, self.number(id) as Oid, self.number(part) as i32)
    }

    fn relation(&self, column: &str) -> ObjectId {
        ObjectId::relation(self.number(column) as Oid)
    }

    /// The entry that it is, or is about. `None` for a further row of the unit itself.
    fn subject(&self) -> Option<ObjectId> {
        Some(match self.catalog.as_str() {
            "pg_attribute" => ObjectId::column(self.number("attrelid") as Oid, self.number("attnum") as i16),
            "pg_index" => self.relation("indexrelid"),
            "pg_description" | "pg_seclabel" => self.address(["classoid", "objoid", "objsubid"]),
            "pg_depend" => self.address(["classid", "objid", "objsubid"]),
            _ => ObjectId(self.class, self.columns.get("oid")?.as_str()?.parse().ok()?, 0),
        })
    }

    /// For a row that is no object of the model, the object that it serves.
    fn serves(&self) -> Option<(ObjectId, ObjectId)> {
        let own = self.subject()?;
        let column = |table: &str, number: i64| ObjectId::column(self.number(table) as Oid, number as i16);
        match (self.catalog.as_str(), self.text("contype")) {
            ("pg_constraint", "p" | "u" | "x") => Some((self.relation("conindid"), own)),
            ("pg_constraint", "n") => Some((own, column("conrelid", self.columns.get("conkey")?.get(0)?.as_i64()?))),
            ("pg_attrdef", _) => Some((own, column("adrelid", self.number("adnum")))),
            _ => None,
        }
    }

    /// What tells it from the other rows of its catalog that go to the same object.
    fn label(&self, is_of_the_object: bool) -> String {
        match self.catalog.as_str() {
            "pg_ts_config_map" => format!(" {} {}", self.number("maptokentype"), self.number("mapseqno")),
            _ if is_of_the_object => String::new(),
            // The triggers of a key are named after their OIDs.
            "pg_trigger" if self.text("tgname").contains("_ConstraintTrigger_") => format!(" {}", self.text("tgfoid")),
            "pg_trigger" => format!(" {}", self.text("tgname")),
            "pg_attribute" => format!(" {}", self.number("attnum")),
            "pg_description" => format!(" {}", self.number("classoid")),
            _ => String::new(),
        }
    }

    /// The catalog's name, which says that the row is there, and each column that is compared and is not zero.
    fn entries(&self, label: &str) -> Vec<(String, String)> {
        let mut entries = vec![(format!("{}{label}", self.catalog), String::new())];
        for (column, value) in &self.columns {
            let key = format!("{}.{column}{label}", self.catalog);
            // How a key was made decides this, and it means nothing there.
            let is_idle = column == "connoinherit" && !["c", "n"].contains(&self.text("contype"));
            let text = match class_of(&key) {
                Class::Restored | Class::Irreversible if !is_idle => printed(value, str::to_owned),
                Class::Reference => printed(value, reference),
                _ => continue,
            };
            if text.len() > LONGEST_VALUE {
                entries.push((key, format!("#{:x}", xxh3_64(text.as_bytes()))));
            } else if !["", "0", "-", "-1", "false"].contains(&text.as_str()) {
                entries.push((key, text));
            }
        }
        entries
    }
}

fn printed(value: &Value, text: fn(&str) -> String) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(string) => text(string),
        Value::Array(items) => items.iter().map(|item| printed(item, text)).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// A function is written as its name, which has a schema unless it is built in.
fn reference(text: &str) -> String {
    let is_stable = text.parse::<Oid>().map_or(!text.contains('.'), |oid| oid < FIRST_UNSTABLE_OID);
    if is_stable { text.to_owned() } else { "another object".into() }
}

pub fn hand_out(change: &mut SchemaChange) {
    let places: BTreeMap<ObjectId, usize> = change.objects.iter().enumerate().map(|(at, own)| (own.id, at)).collect();
    let mut writers: BTreeMap<ObjectId, Writers> = BTreeMap::new();
    for (unit, rows) in std::mem::take(&mut change.rows) {
        let served: BTreeMap<ObjectId, ObjectId> = rows.iter().filter_map(CatalogRow::serves).collect();
        for row in &rows {
            let subject = row.subject().unwrap_or(unit);
            let whole = ObjectId(subject.0, subject.1, 0);
            let candidates = [Some(&subject), served.get(&subject), Some(&whole), served.get(&whole), Some(&unit)];
            let Some(at) = candidates.into_iter().flatten().find_map(|id| places.get(id)) else { continue };
            let object = Arc::make_mut(&mut change.objects[*at]);
            let written = writers.entry(object.id).or_default();
            let is_row_type = row.catalog == "pg_type" && unit.as_relation().is_some();
            // The later steps of a concurrent build that failed are in no journal.
            let is_late_step = row.catalog == "pg_index" && object.facet("invalid").is_some();
            if is_row_type {
                written.row_type = Some(row.writer);
            } else if !is_late_step {
                written.take(row.writer);
            }
            // The query of a view decides what its columns are.
            let is_derived = is_row_type || object.kind == ObjectKind::ViewColumn || row.catalog == "pg_attrdef";
            if !is_derived && !row.columns.is_empty() {
                object.row.extend(row.entries(&row.label(object.id == subject)));
            }
        }
    }
    for object in change.objects.iter_mut().filter(|object| writers.contains_key(&object.id)) {
        let row = &mut Arc::make_mut(object).row;
        if row.is_empty() {
            row.insert("pg_catalog".into(), String::new());
        }
        row.share();
    }
    change.writers.extend(writers);
}
