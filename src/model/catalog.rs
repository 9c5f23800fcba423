//! Table definitions, and the definition of every table at every point of the journal.

use std::{collections::BTreeMap, sync::Arc};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::name::{Pattern, qualified};
use super::{EventId, Lsn, Oid, Transaction};

/// What `walback.describe` says of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableDef {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub partitioned: bool,
    /// The top of its partition tree, or the table itself.
    pub root: Oid,
    /// Parents by partitioning or inheritance.
    pub parents: Vec<Oid>,
    pub partition_columns: Vec<String>,
    pub columns: Vec<ColumnDef>,
    pub key: Option<KeyDef>,
    pub cascades: Vec<Cascade>,
    /// The OID of its entry in our publication while it is protected. A new one means that there was a break.
    pub membership: Option<Oid>,
    /// Why it is not, or must no longer be, protected.
    pub obstacle: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnDef {
    pub number: i16,
    pub name: String,
    pub type_id: Oid,
    /// The enum labels and composite fields that its text is made of. Old text stays valid while its facts hold.
    pub type_facts: Vec<String>,
    pub generated: bool,
    /// The value that rows older than the column have.
    pub missing: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyDef {
    pub index: Oid,
    pub columns: Vec<i16>,
    pub deferrable: bool,
}

/// A foreign key with ON DELETE CASCADE.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cascade {
    pub parent: Oid,
    pub columns: Vec<i16>,
}

impl TableDef {
    pub fn qualified(&self) -> String {
        qualified(&self.schema, &self.name)
    }

    pub fn is_excluded(&self) -> bool {
        self.obstacle.as_deref() == Some("excluded")
    }

    /// It holds rows, the operator wants it protected, and it is not.
    pub fn is_exposed(&self) -> bool {
        !self.partitioned && self.membership.is_none() && !self.is_excluded()
    }

    pub fn column(&self, number: i16) -> Option<&ColumnDef> {
        self.columns.iter().find(|column| column.number == number)
    }

    pub fn column_named(&self, name: &str) -> Option<&ColumnDef> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Whether rows of one definition are rows of the other. VACUUM FULL and REINDEX change the rest unannounced.
    pub fn same_rows(&self, other: &Self) -> bool {
        let essence = |c: &ColumnDef| (c.number, c.name.clone(), c.type_id, c.type_facts.clone(), c.generated);
        (self.root, self.membership) == (other.root, other.membership)
            && self.columns.iter().map(essence).eq(other.columns.iter().map(essence))
    }
}

/// Which tables the operator wants protected.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    /// Empty means all.
    pub schemas: Vec<String>,
    pub excluded: Vec<Pattern>,
}

impl Scope {
    pub fn includes(&self, schema: &str, table: &str) -> bool {
        (self.schemas.is_empty() || self.schemas.iter().any(|wanted| wanted == schema))
            && !self.excluded.iter().any(|pattern| pattern.matches(schema, table))
    }
}

/// One message from the event trigger, or from `init`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SchemaChange {
    /// Absent when walback only reports what it found or did itself.
    pub command: Option<Command>,
    pub tables: Vec<Arc<TableDef>>,
    /// `tables` lists every table there is.
    pub complete: bool,
    pub dropped: Vec<Oid>,
    /// Tables whose values were replaced without any row change being sent.
    pub rewritten: Vec<Oid>,
    /// The trigger failed with this error, so a schema change went unrecorded.
    pub fault: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Command {
    /// Such as `ALTER TABLE`.
    pub tag: String,
    pub objects: Vec<String>,
    /// The start of the text that the client sent; absent if it may hold a password.
    pub statement: Option<String>,
    pub role: String,
    pub application: String,
}

impl Command {
    pub fn describe(&self) -> String {
        format!("{} {}", self.tag, super::words::list(&self.objects)).trim_end().to_owned()
    }

    /// A refresh recomputes a view from its tables: there is nothing in it to take back.
    pub fn is_refresh(&self) -> bool {
        self.tag == "REFRESH MATERIALIZED VIEW"
    }
}

impl SchemaChange {
    pub fn touched(&self) -> impl Iterator<Item = Oid> {
        self.tables.iter().map(|table| table.oid).chain(self.dropped.iter().chain(&self.rewritten).copied())
    }
}

#[derive(Clone, Debug)]
pub struct Version {
    pub since: EventId,
    pub lsn: Lsn,
    pub time: DateTime<Utc>,
    pub def: Arc<TableDef>,
    pub dropped: bool,
    /// Row images from before this version no longer tell what the rows hold.
    pub rewritten: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    tables: BTreeMap<Oid, Vec<Version>>,
}

impl Catalog {
    pub fn record(&mut self, id: EventId, transaction: &Transaction, change: &SchemaChange) {
        let (lsn, time) = (transaction.lsn, transaction.time);
        let version = |def: &Arc<TableDef>, dropped, rewritten| Version {
            since: id,
            lsn,
            time,
            def: def.clone(),
            dropped,
            rewritten,
        };
        for def in &change.tables {
            let versions = self.tables.entry(def.oid).or_default();
            let last = versions.last().filter(|last| !last.dropped);
            if last.is_none_or(|last| last.def != *def) {
                // Columns that changed with no command seen may have changed in any way.
                let numbers = |def: &TableDef| def.columns.iter().map(|c| (c.number, c.type_id)).collect::<Vec<_>>();
                let unseen = change.command.is_none() && last.is_some_and(|last| numbers(&last.def) != numbers(def));
                versions.push(version(def, false, unseen));
            }
        }
        let mut dropped = change.dropped.clone();
        if change.complete {
            let listed: rustc_hash::FxHashSet<Oid> = change.touched().collect();
            dropped.extend(self.current().map(|def| def.oid).filter(|oid| !listed.contains(oid)));
        }
        for (oids, is_drop) in [(&dropped, true), (&change.rewritten, false)] {
            for oid in oids {
                if let Some(versions) = self.tables.get_mut(oid) {
                    let next = versions.last().map(|last| version(&last.def, is_drop, !is_drop));
                    versions.extend(next);
                }
            }
        }
    }

    /// Every version of every table that the journal has known.
    pub fn all(&self) -> impl Iterator<Item = &[Version]> {
        self.tables.values().map(Vec::as_slice)
    }

    pub fn versions(&self, table: Oid) -> &[Version] {
        self.tables.get(&table).map_or(&[], Vec::as_slice)
    }

    /// The version in force at an event, then all later ones. Empty if the table was unknown at the time.
    pub fn versions_from(&self, table: Oid, id: EventId) -> &[Version] {
        let versions = self.versions(table);
        versions.partition_point(|version| version.since <= id).checked_sub(1).map_or(&[], |at| &versions[at..])
    }

    pub fn now(&self, table: Oid) -> Option<&Arc<TableDef>> {
        self.versions(table).last().filter(|version| !version.dropped).map(|version| &version.def)
    }

    pub fn current(&self) -> impl Iterator<Item = &Arc<TableDef>> {
        self.tables.keys().filter_map(|oid| self.now(*oid))
    }

    /// The top of the table's partition tree when it was last seen.
    pub fn root(&self, table: Oid) -> Oid {
        self.versions(table).last().map_or(table, |version| version.def.root)
    }

    /// The table's latest name.
    pub fn name(&self, table: Oid) -> String {
        self.versions(table).last().map_or_else(|| format!("the table with OID {table}"), |last| last.def.qualified())
    }
}
