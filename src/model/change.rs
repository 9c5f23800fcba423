//! What the journal holds: transactions, their row changes, and notes about everything else.

use std::{ops::Range, sync::Arc};

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Author, ChangeSet, Changed, Lsn, ObjectId, Relay, SchemaChange, Text, Xid};

pub type Oid = u32;
/// Below this are the objects that every database has.
pub const FIRST_USER_OID: Oid = 16384;

/// The type `oid`, whose values may name large objects.
pub const OID_TYPE: Oid = 26;

/// The journal numbers every row change and note, without holes, in commit order. LSNs cannot serve: rows share them.
pub type EventId = u64;

/// The server's text for a value, in the journal's [`super::Encoding`], or NULL. It is compared as text and never parsed and reprinted.
pub type Value = Option<Text>;

/// One value for each column.
pub type Image = Vec<Value>;

/// The bytes of a row's values.
pub fn image_size(image: &Image) -> usize {
    image.iter().flatten().map(|text| text.len()).sum()
}

/// For a value that reads alike in every encoding, such as a number or a time.
pub fn ascii(value: &Value) -> Option<&str> {
    str::from_utf8(value.as_ref()?).ok()
}

/// A number's text without the zeros that end its fraction.
pub fn without_scale(number: &[u8]) -> &[u8] {
    if !matches!(number.last(), Some(b'0' | b'.')) || !number.contains(&b'.') {
        return number;
    }
    let end = number.iter().rposition(|digit| *digit != b'0');
    end.map_or(number, |end| number[..=end].strip_suffix(b".").unwrap_or(&number[..=end]))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    Insert,
    Update,
    Delete,
    Truncate,
    Ddl,
}

impl Op {
    pub const ALL: [Self; 5] = [Self::Insert, Self::Update, Self::Delete, Self::Truncate, Self::Ddl];

    pub fn of<T>(before: &Option<T>, after: &Option<T>) -> Self {
        match (before, after) {
            (None, _) => Self::Insert,
            (_, None) => Self::Delete,
            _ => Self::Update,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Insert => "insert",
            Self::Update => "update",
            Self::Delete => "delete",
            Self::Truncate => "truncate",
            Self::Ddl => "ddl",
        }
    }
}

/// A table as the replication stream described it when a row was sent.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub table: Oid,
    pub schema: String,
    pub name: String,
    /// Without REPLICA IDENTITY FULL, before images are incomplete and must not be trusted.
    pub full: bool,
    /// The columns whose values the plugin may have lost in this row.
    pub doubtful: Vec<String>,
    pub columns: Vec<LayoutColumn>,
}

impl Layout {
    /// That of whole rows of a table, without its generated columns.
    pub fn of_stored_columns(table: &super::TableDef) -> Self {
        let stored = table.columns.iter().filter(|column| !column.generated);
        Self {
            table: table.oid,
            schema: table.schema.clone(),
            name: table.name.clone(),
            full: true,
            doubtful: Vec::new(),
            columns: stored.map(|column| LayoutColumn { name: column.name.clone(), type_id: column.type_id }).collect(),
        }
    }

    /// The table of rows that wal2json sent under a name which no journaled definition has.
    pub const UNKNOWN_TABLE: Oid = 1;
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LayoutColumn {
    pub name: String,
    pub type_id: Oid,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RowChange {
    pub layout: Arc<Layout>,
    pub before: Option<Image>,
    pub after: Option<Image>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Counts {
    pub inserts: u64,
    pub updates: u64,
    pub deletes: u64,
}

impl Counts {
    pub fn add(&mut self, op: Op, n: u64) {
        match op {
            Op::Insert => self.inserts += n,
            Op::Update => self.updates += n,
            Op::Delete => self.deletes += n,
            Op::Truncate | Op::Ddl => {}
        }
    }

    pub fn by_op(&self) -> [(Op, u64); 3] {
        [(Op::Insert, self.inserts), (Op::Update, self.updates), (Op::Delete, self.deletes)]
    }

    pub fn total(&self) -> u64 {
        self.inserts + self.updates + self.deletes
    }
}

/// An event that is not a row change.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Note {
    Schema(Box<SchemaChange>),
    Truncate(Oid),
    Undo(Mark),
    /// From `walback.label`.
    Label(String),
    Peer(Relay),
    /// What an erasure has left of a row change.
    Erased(Oid, Op),
}

/// Written by an undo inside its own transaction, so it is in the journal exactly when that committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mark {
    /// The journal whose event ids `reversed` uses.
    pub journal: String,
    pub plan: String,
    /// Absent when an operator ran the plan's script.
    pub job: Option<String>,
    /// False on all but the final batch.
    pub last: bool,
    pub rows: u64,
    pub reversed: ChangeSet,
    /// The columns that it treated as differences, each by its table and number.
    pub deltas: Vec<(Oid, i16)>,
    /// The dropped objects that it made again, each with the names that lead to it now.
    pub restored: Vec<(ObjectId, Vec<String>)>,
    /// A position of the journal, and the id of the first event from there on.
    #[serde(default)]
    pub as_of: Option<(Lsn, EventId)>,
}

/// All of a committed transaction but its row images.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transaction {
    pub xid: Xid,
    /// Where its commit record starts.
    pub lsn: Lsn,
    #[serde(with = "chrono::serde::ts_microseconds")]
    pub time: DateTime<Utc>,
    pub origin: Option<String>,
    pub events: Range<EventId>,
    pub counts: Vec<(Oid, Counts)>,
    /// In the order of their tables.
    pub changed: Vec<Changed>,
    /// Known only with attribution.
    pub author: Option<Arc<Author>>,
    #[serde(with = "notes_as_json")]
    pub notes: Vec<(EventId, Note)>,
}

impl Transaction {
    /// Its changes to some tables together, such as the partitions of one.
    pub fn counts_in(&self, is_among: impl Fn(Oid) -> bool) -> Counts {
        let mut sum = Counts::default();
        for (_, counts) in self.counts.iter().filter(|(table, _)| is_among(*table)) {
            counts.by_op().into_iter().for_each(|(op, n)| sum.add(op, n));
        }
        sum
    }

    pub fn mark(&self) -> Option<(EventId, &Mark)> {
        self.notes.iter().find_map(|(id, note)| match note {
            Note::Undo(mark) => Some((*id, mark)),
            _ => None,
        })
    }

    pub fn note(&self, id: EventId) -> Option<&Note> {
        self.notes.binary_search_by_key(&id, |(noted, _)| *noted).ok().map(|at| &self.notes[at].1)
    }

    pub fn relays(&self) -> impl Iterator<Item = (EventId, &Relay)> {
        self.notes.iter().filter_map(|(id, note)| if let Note::Peer(relay) = note { Some((*id, relay)) } else { None })
    }

    /// Whether two-way following made it.
    pub fn is_from_peer(&self) -> bool {
        self.origin.is_some() && self.notes.iter().rev().any(|(_, note)| matches!(note, Note::Peer(Relay::Mark)))
    }

    pub fn schema_changes(&self) -> impl Iterator<Item = &SchemaChange> {
        self.notes.iter().filter_map(|(_, note)| match note {
            Note::Schema(change) if change.command.is_some() => Some(&**change),
            _ => None,
        })
    }

    pub fn labels(&self) -> impl Iterator<Item = &String> {
        self.notes.iter().filter_map(|(_, note)| match note {
            Note::Label(label) => Some(label),
            _ => None,
        })
    }

    pub fn truncated(&self) -> impl Iterator<Item = Oid> {
        self.notes.iter().filter_map(|(_, note)| match note {
            Note::Truncate(table) => Some(*table),
            _ => None,
        })
    }

    pub fn erased(&self) -> impl Iterator<Item = (Oid, Op)> {
        self.notes.iter().filter_map(|(_, note)| match note {
            Note::Erased(table, op) => Some((*table, *op)),
            _ => None,
        })
    }

    /// The tables whose rows it changed or truncated.
    pub fn tables(&self) -> impl Iterator<Item = Oid> {
        self.counts.iter().map(|(table, _)| *table).chain(self.truncated())
    }
}

/// Notes are stored as JSON so that they can gain fields without a new segment format.
mod notes_as_json {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    use super::{EventId, Note};

    pub fn serialize<S: Serializer>(notes: &[(EventId, Note)], to: S) -> Result<S::Ok, S::Error> {
        let texts: Result<Vec<_>, _> = notes.iter().map(serde_json::to_string).collect();
        texts.map_err(ser::Error::custom)?.serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(EventId, Note)>, D::Error> {
        let texts = Vec::<String>::deserialize(from)?;
        texts.iter().map(|text| serde_json::from_str(text).map_err(de::Error::custom)).collect()
    }
}

/// A stretch of the source's history that the journal does not hold.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Gap {
    pub from_lsn: Lsn,
    pub to_lsn: Lsn,
    /// When capture resumed.
    pub until: DateTime<Utc>,
    pub reason: String,
}
