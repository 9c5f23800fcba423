//! A table as a plan wants it: the columns that every row image is brought into.
//!
//! A partitioned table counts as one table, so that a row can be followed from one partition to another.

use std::collections::BTreeSet;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::model::sql::Sql;
use crate::model::{ColumnDef, Encoding, Image, ObjectId, Oid, TableDef, Value};

#[derive(Clone, Debug)]
pub struct TableShape {
    pub oid: Oid,
    /// For people, and quoted for SQL; both as it is called when its rows are written.
    pub name: String,
    pub quoted_name: Sql,
    /// As it is now or, unless it is `live`, as it last was.
    pub def: Arc<TableDef>,
    pub live: bool,
    /// Without the generated ones, which the server computes. Images have exactly these. Each has its live name.
    pub columns: Vec<ColumnDef>,
    pub column_plans: Vec<ColumnPlan>,
    /// Empty if it has none.
    pub key: Vec<usize>,
    /// The columns that decide which partition a row is in.
    pub routing: Vec<usize>,
    /// The constraints that the plan drops before it writes, each by its top table and name.
    pub dropped_constraints: Arc<BTreeSet<(Oid, String)>>,
    /// The partitions that it drops.
    pub dropped_partitions: Vec<Oid>,
    /// The stored columns that the plan knows nothing of, and must leave as they are.
    pub untouched_columns: Vec<String>,
    /// That of its images.
    pub encoding: Encoding,
}

/// How a column's values get into the table.
#[derive(Clone, Debug)]
pub struct ColumnPlan {
    pub lineage: ObjectId,
    /// Its name by then.
    pub name: String,
    pub live: bool,
    /// Its type by then, if it has another or none now. Such values are staged as text.
    pub cast: Option<Sql>,
    /// The journal knows its value in every row throughout, so it can help to recognise a row.
    pub stable: bool,
    /// What is written is the difference that the plan makes, whatever the live row holds.
    pub is_delta: bool,
    /// SQL for its default.
    pub default: Option<Sql>,
}

impl TableShape {
    /// By its live name.
    pub fn position(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn position_of(&self, lineage: ObjectId) -> Option<usize> {
        self.column_plans.iter().position(|column_plan| column_plan.lineage == lineage)
    }

    pub fn stable(&self) -> impl Iterator<Item = usize> {
        (0..self.columns.len()).filter(|column| self.column_plans[*column].stable)
    }

    /// What a row is recognised by.
    pub fn digest(&self, image: &Image) -> u128 {
        digest(self.stable().map(|column| &image[column]))
    }

    /// The live columns that tell rows apart although we cannot: in a table without a key, all rows are then written.
    pub fn unknown_in_keyless(&self) -> impl Iterator<Item = usize> {
        let unknown_in_keyless = |column: &usize| {
            self.key.is_empty() && self.column_plans[*column].live && !self.column_plans[*column].stable
        };
        (0..self.columns.len()).filter(unknown_in_keyless)
    }
}

/// How the rows of a table can be told apart over a stretch of its history.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowIdentity {
    Key,
    /// The key may repeat inside a transaction, so only the whole image will do.
    DeferrableKey,
    /// The table is a multiset.
    Image,
}

/// The first 16 bytes of the SHA-256 of `row(…)::text`, so the server can compute the same for a live row.
pub fn digest<'a>(values: impl IntoIterator<Item = &'a Value>) -> u128 {
    let mut hasher = Sha256::new();
    let rest = write_record(values, |written| hasher.update(std::mem::take(written)));
    u128::from_be_bytes(*hasher.chain_update(rest).finalize().first_chunk().expect("SHA-256 has 32 bytes"))
}

/// The values as `row(…)::text` prints them.
pub fn record<'a>(values: impl IntoIterator<Item = &'a Value>) -> Vec<u8> {
    write_record(values, |_| {})
}

/// `drain` may take what is written, after each piece of a large value.
fn write_record<'a>(values: impl IntoIterator<Item = &'a Value>, mut drain: impl FnMut(&mut Vec<u8>)) -> Vec<u8> {
    let is_special = |byte: &u8| matches!(byte, b'"' | b'\\' | b'(' | b')' | b',' | b' ' | b'\t'..=b'\r');
    let escape = |text: &[u8], record: &mut Vec<u8>| {
        for piece in text.split_inclusive(|byte| matches!(byte, b'"' | b'\\')) {
            record.extend_from_slice(piece);
            record.extend(piece.last().filter(|byte| matches!(byte, b'"' | b'\\')));
        }
    };
    let mut record = Vec::with_capacity(256);
    record.push(b'(');
    for (at, value) in values.into_iter().enumerate() {
        if at > 0 {
            record.push(b',');
        }
        match value {
            None => {}
            Some(text) if text.is_large() => {
                let pieces = || text.pieces().map(|piece| piece.expect("a scratch file cannot be read"));
                let quote = pieces().any(|piece| piece.iter().any(is_special)).then_some(b'"');
                record.extend(quote);
                for piece in pieces() {
                    escape(&piece, &mut record);
                    drain(&mut record);
                }
                record.extend(quote);
            }
            Some(text) if !text.is_empty() && !text.iter().any(is_special) => record.extend_from_slice(text),
            Some(text) => {
                record.push(b'"');
                escape(text, &mut record);
                record.push(b'"');
            }
        }
    }
    record.push(b')');
    record
}
