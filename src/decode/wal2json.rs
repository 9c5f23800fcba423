//! wal2json's format 2, with each value turned back into the server's own text.
//!
//! Before 2.6 it writes NaN and the infinities as null, but names each in a debug notice just before the row. So a
//! row without a notice has true NULLs, and one with notices is exact unless it also has a numeric NULL.

use bytes::Bytes;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::json::{Cursor, Scalar};
use super::{Decoded, malformed};
use crate::error::Result;
use crate::model::{Encoding, Lsn, Oid, Op, Value};

pub const OPTIONS: &str = r#""format-version" '2', "include-xids" '1', "include-timestamp" '1', "include-lsn" '1',
"include-origin" '1', "include-types" '0', "include-type-oids" '1', "add-msg-prefixes" 'walback,walback.author,walback.sync'"#;

/// 2.6 has this option, and an older one refuses to start with it.
pub const EXACT_NUMBERS: &str = r#""numeric-data-types-as-string" '1'"#;

/// Stands for a value that was one of these. No numeric type accepts it, so it can never be written.
pub const DOUBTFUL: &str = "(NULL, NaN or Infinity)";

const BOOL: Oid = 16;
const BYTEA: Oid = 17;
/// real, double precision and numeric. A domain over one is sent as text.
const WITH_SPECIALS: [Oid; 3] = [700, 701, 1700];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    pub name: String,
    pub type_id: Oid,
    pub value: Value,
}

/// A schema and a table. wal2json sends no OID.
pub type Name = (String, String);

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedRow {
    pub table: Name,
    pub op: Op,
    /// Only the key, unless the table's replica identity is FULL.
    pub before: Vec<Cell>,
    /// Without the TOAST values that did not change.
    pub after: Vec<Cell>,
    /// The values that were written as null and are not, in the order of `after` and then `before`.
    pub specials: Vec<Bytes>,
}

#[derive(Debug, PartialEq)]
pub enum Said {
    Plain(Decoded),
    /// With the number of its replication origin, or 0.
    Begin(Decoded, u16),
    Row(NamedRow),
    /// The tables of one TRUNCATE come one by one, with the same LSN.
    Truncate(Name, Lsn),
}

#[derive(Default)]
pub struct Decoder {
    /// wal2json does not convert to the client's encoding.
    sent: Encoding,
    journaled: Encoding,
    specials: Vec<Bytes>,
}

impl Decoder {
    pub fn new(sent: Encoding, journaled: Encoding) -> Self {
        Self { sent, journaled, specials: Vec::new() }
    }

    pub fn notice(&mut self, text: &str) {
        self.specials.extend(text.strip_prefix("special value: ").map(|value| Bytes::from(value.to_owned())));
    }

    fn converted(&self, text: Bytes) -> Bytes {
        if self.sent == self.journaled { text } else { self.sent.show(&text).into_owned().into() }
    }

    fn name(&self, cursor: &mut Cursor) -> Result<String> {
        Ok(self.sent.show(&cursor.text()?).into_owned())
    }

    /// The table of a message of which only the start is at hand. `None` if it is no row.
    pub fn table_of_start(&mut self, input: Bytes) -> Option<Name> {
        self.specials.clear();
        let (mut schema, mut table) = (None, None);
        _ = Cursor(input).object(|cursor, key| {
            match key {
                b"schema" => schema = Some(self.name(cursor)?),
                b"table" => table = Some(self.name(cursor)?),
                _ => _ = cursor.scalar()?,
            }
            Ok(())
        });
        schema.zip(table)
    }

    fn cell(&self, cursor: &mut Cursor) -> Result<Cell> {
        let mut name = None;
        let mut type_id = None;
        let mut value = None;
        cursor.object(|cursor, key| {
            match key {
                b"name" => name = Some(self.name(cursor)?),
                // It is printed with a sign.
                b"typeoid" => type_id = Some(cursor.parsed::<i64>()? as Oid),
                b"value" => value = Some(cursor.scalar()?),
                _ => _ = cursor.scalar()?,
            }
            Ok(())
        })?;
        let ((name, type_id), value) =
            name.zip(type_id).zip(value).ok_or_else(|| malformed("a column lacks its name, type or value"))?;
        let value = match value {
            Scalar::Bare(word) if word == "null" => None,
            Scalar::Bare(word) if type_id == BOOL => Some(word.slice(..1)),
            Scalar::Bare(number) => Some(number),
            Scalar::Text(digits) if type_id == BYTEA => Some([b"\\x", &digits[..]].concat().into()),
            Scalar::Text(text) => Some(self.converted(text)),
        };
        Ok(Cell { name, type_id, value: value.map(Into::into) })
    }

    /// `None` for a message outside any transaction.
    pub fn decode(&mut self, input: Bytes) -> Result<Option<Said>> {
        let specials = std::mem::take(&mut self.specials);
        let mut action = Bytes::new();
        let mut prefix = None;
        let mut content = None;
        let mut transactional = false;
        let mut xid = None;
        let mut lsn = None;
        let mut end = None;
        let mut time = None;
        let mut origin = None;
        let mut schema = None;
        let mut table = None;
        let mut before = Vec::new();
        let mut after = Vec::new();
        Cursor(input).object(|cursor, key| {
            let is_begin = action == "B";
            match key {
                b"action" => action = cursor.text()?,
                b"xid" if is_begin => xid = Some(cursor.parsed()?),
                b"origin" if is_begin => origin = Some(cursor.parsed()?),
                b"timestamp" if is_begin => time = commit_time(&cursor.text()?),
                b"lsn" if is_begin || action == "T" => lsn = Some(cursor.parsed()?),
                b"nextlsn" => end = Some(cursor.parsed()?),
                b"schema" => schema = Some(self.name(cursor)?),
                b"table" => table = Some(self.name(cursor)?),
                b"columns" => cursor.array(|cursor| self.cell(cursor).map(|cell| after.push(cell)))?,
                b"identity" => cursor.array(|cursor| self.cell(cursor).map(|cell| before.push(cell)))?,
                b"transactional" => transactional = cursor.parsed()?,
                b"prefix" => prefix = Some(String::from_utf8_lossy(&cursor.text()?).into_owned()),
                b"content" => content = Some(cursor.text()?),
                _ => _ = cursor.scalar()?,
            }
            Ok(())
        })?;
        let table = schema.zip(table);
        let row = |table: Option<Name>, op| Some(Said::Row(NamedRow { table: table?, op, before, after, specials }));
        let said = match &action[..] {
            b"B" => (|| Some(Said::Begin(Decoded::Begin { xid: xid?, lsn: lsn?, time: time? }, origin?)))(),
            b"C" => end.map(|end| Said::Plain(Decoded::Commit { end })),
            b"I" => row(table, Op::Insert),
            b"U" => row(table, Op::Update),
            b"D" => row(table, Op::Delete),
            b"T" => table.zip(lsn).map(|(table, lsn)| Said::Truncate(table, lsn)),
            b"M" if !transactional => return Ok(None),
            b"M" => prefix.zip(content).map(|(prefix, content)| Said::Plain(Decoded::Message { prefix, content })),
            _ => return Err(malformed("a message is of an unknown kind")),
        };
        said.map(Some).ok_or_else(|| malformed("a message lacks one of its fields"))
    }
}

fn commit_time(text: &[u8]) -> Option<DateTime<Utc>> {
    Some(DateTime::parse_from_str(str::from_utf8(text).ok()?, "%F %T%.f%#z").ok()?.to_utc())
}

impl NamedRow {
    /// Puts the special values back. Returns the columns that stay in doubt, which then hold [`DOUBTFUL`].
    pub fn restore_specials(&mut self, is_not_null: impl Fn(&str) -> bool) -> Vec<String> {
        if self.specials.is_empty() {
            return Vec::new();
        }
        let cells = self.after.iter_mut().chain(&mut self.before);
        let mut nulls: Vec<_> =
            cells.filter(|cell| cell.value.is_none() && WITH_SPECIALS.contains(&cell.type_id)).collect();
        if nulls.iter().filter(|cell| is_not_null(&cell.name)).count() == self.specials.len() {
            nulls.retain(|cell| is_not_null(&cell.name));
        }
        if nulls.len() == self.specials.len() {
            nulls
                .into_iter()
                .zip(self.specials.drain(..))
                .for_each(|(cell, special)| cell.value = Some(special.into()));
            return Vec::new();
        }
        nulls.iter_mut().for_each(|cell| cell.value = Some(crate::model::Text::copied(DOUBTFUL.as_bytes())));
        let names: std::collections::BTreeSet<_> = nulls.iter().map(|cell| cell.name.clone()).collect();
        names.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn insert(cells: &[(Oid, &str)]) -> String {
        let cell = |(at, (type_id, value))| format!(r#"{{"name":"c{at}","typeoid":{type_id},"value":{value}}}"#);
        let cells: Vec<_> = cells.iter().copied().enumerate().map(cell).collect();
        format!(r#"{{"action":"I","xid":7,"schema":"s","table":"t","columns":[{}]}}"#, cells.join(","))
    }

    fn values(cells: &[(Oid, &str)], specials: &[&str], not_null: &str) -> (Vec<Option<String>>, Vec<String>) {
        let mut decoder = Decoder::default();
        specials.iter().for_each(|value| decoder.notice(&format!("special value: {value}")));
        let Ok(Some(Said::Row(mut row))) = decoder.decode(insert(cells).into()) else { panic!() };
        let doubtful = row.restore_specials(|name| name == not_null);
        (row.after.iter().map(|cell| Encoding::default().text(&cell.value)).collect(), doubtful)
    }

    #[test]
    fn values_are_the_servers_text() {
        let long = "9007199254740993.10000000000000000000";
        let (got, _) = values(&[(1700, long), (701, "-0"), (16, "false"), (17, r#""00ff""#), (25, "null")], &[], "");
        let got: Vec<_> = got.iter().map(Option::as_deref).collect();
        assert_eq!(got, [Some(long), Some("-0"), Some("f"), Some("\\x00ff"), None]);
    }

    #[test]
    fn a_null_that_may_be_a_special_value_is_never_taken_for_null() {
        let nulls = [(701, "null"), (25, "null"), (1700, "null")];
        let some = |text: &str| Some(text.to_owned());
        assert_eq!(values(&nulls, &["NaN", "-Infinity"], ""), (vec![some("NaN"), None, some("-Infinity")], vec![]));
        assert_eq!(values(&nulls, &["NaN"], "c2"), (vec![None, None, some("NaN")], vec![]));
        let doubtful = vec!["c0".to_owned(), "c2".to_owned()];
        assert_eq!(values(&nulls, &["NaN"], ""), (vec![some(DOUBTFUL), None, some(DOUBTFUL)], doubtful));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_text_comes_back_and_none_cut_short_does(text in "[\\x01-\\x7f\\PC]*", cut in any::<prop::sample::Index>()) {
            let cells = [(25, &*serde_json::to_string(&text).unwrap())];
            prop_assert_eq!(values(&cells, &[], "").0, [Some(text)]);
            let message = Bytes::from(insert(&cells));
            prop_assert!(Decoder::default().decode(message.slice(..cut.index(message.len()))).is_err());
        }
    }
}
