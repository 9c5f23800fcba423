//! Reads a table's rows from a server, each with its place and its writer.

use std::sync::Arc;

use roaring::RoaringBitmap;

use super::file::Row;
use super::layout::{Key, key_positions, stored};
use crate::error::{Code, Error, Result};
use crate::model::run_as::RunAs;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{ColumnDef, Encoding, FIRST_USER_OID, Oid, TableDef, Xid};
use crate::postgres::Session;
use crate::rescue::place::Place;

/// How many places or keys one statement names.
pub const CHUNK: usize = 50_000;

/// A table in a session that has a transaction open.
pub struct Table<'a> {
    session: &'a Session,
    pub def: Arc<TableDef>,
    /// While it is the same, a place and a writer stand for one version of a row. `None` in a copy from a dump.
    pub file: Option<Oid>,
    run_as: RunAs,
    pub encoding: Encoding,
}

impl<'a> Table<'a> {
    /// `oid` is the table's in that server.
    pub fn open(
        session: &'a Session,
        def: &Arc<TableDef>,
        (oid, file): (Oid, Option<Oid>),
        encoding: Encoding,
    ) -> Result<Self> {
        Ok(Self { session, def: def.clone(), file, run_as: RunAs::reader(session, oid)?, encoding })
    }

    /// Whether rows can be asked for by their keys: the operators of other types are not on our search path.
    pub fn can_look_up(def: &TableDef) -> bool {
        let is_built_in = |number: &i16| def.column(*number).is_some_and(|column| column.type_id < FIRST_USER_OID);
        def.key.as_ref().is_some_and(|key| key.columns.iter().all(is_built_in))
    }

    /// Every transaction before it had ended when this was asked.
    pub fn horizon(&self) -> Result<Xid> {
        Ok(self.session.snapshot()?.horizon())
    }

    /// Rows that do not satisfy `with_values` come with an empty line.
    fn read(&self, condition: &Sql, with_values: &Sql, mut visit: impl FnMut(&mut Row) -> Result<()>) -> Result<()> {
        let value = |column: &ColumnDef| {
            let name = quote(&column.name);
            match self.run_as.is_owner() {
                true => sql!(
                    ", case when {with_values} and num_nulls(t.{name}) = 0 then format('%s', t.{name}) end",
                    with_values,
                    name
                ),
                false => sql!(", case when {with_values} then t.{name} end", with_values, name),
            }
        };
        let values: Sql =
            if with_values.as_str() == "false" { Sql::new() } else { stored(&self.def).map(value).collect() };
        let width = if values.is_empty() { 0 } else { stored(&self.def).count() };
        let query = sql!(
            "select t.ctid, t.xmin, ({with_values})::int{values} from only {} t where {condition}",
            self.def.quoted(),
            with_values,
            values,
            condition
        );
        let query = self.run_as.query(&query, &vec!["text"; 3 + width], 0);
        let mut row = Row::default();
        self.run_as.scope(self.session, || {
            self.session.copy_out(sql!("copy ({query}) to stdout{}", self.encoding.copy_options(), query), |line| {
                parse(&line, &mut row).ok_or_else(|| Error::failed(Code::Internal, "a row has no place"))?;
                visit(&mut row)
            })
        })
    }

    /// With the values of only those that a transaction from `horizon` on has written.
    pub fn all(&self, horizon: Option<Xid>, visit: impl FnMut(&mut Row) -> Result<()>) -> Result<()> {
        let is_young = |horizon: Xid| sql!("age(t.xmin) <= (select age('{}'::xid))", horizon.0 as u32);
        self.read(&"true".into(), &horizon.map_or("true".into(), is_young), visit)
    }

    /// By their places, whatever the planner makes of so many.
    fn among<T>(&self, places: &[Place], work: impl FnOnce(Sql) -> Result<T>) -> Result<T> {
        self.session.run("set local enable_seqscan = off")?;
        let done = work(sql!("t.ctid = any((select '{{{}}}'::tid[])::tid[])", places.iter().joined(",")))?;
        self.session.run("set local enable_seqscan = on").map(|()| done)
    }

    pub fn at(&self, places: impl Iterator<Item = u64>, mut visit: impl FnMut(&mut Row) -> Result<()>) -> Result<()> {
        in_chunks(places, |chunk| self.among(chunk, |there| self.read(&there, &"true".into(), &mut visit)))
    }

    /// Visits those of the places that have no row by one of these writers.
    pub fn left(
        &self,
        places: impl Iterator<Item = u64>,
        writers: &RoaringBitmap,
        mut visit: impl FnMut(Place),
    ) -> Result<()> {
        in_chunks(places, |chunk| {
            let mut stayed = Vec::new();
            self.among(chunk, |there| {
                if writers.len() <= CHUNK as u64 {
                    let count = sql!(
                        "select count(*) from only {} t where {there} and t.xmin = any('{{{}}}'::xid[])",
                        self.def.quoted(),
                        writers.iter().joined(","),
                        there
                    );
                    if self.run_as.column::<i64>(self.session, &count, "int8", &[])? == [chunk.len() as i64] {
                        stayed = chunk.to_vec();
                        return Ok(());
                    }
                }
                self.read(&there, &"false".into(), |row| {
                    stayed.extend(writers.contains(row.writer).then_some(row.place));
                    Ok(())
                })
            })?;
            stayed.sort_unstable();
            chunk.iter().filter(|place| stayed.binary_search(place).is_err()).for_each(|place| visit(*place));
            Ok(())
        })
    }

    pub fn with_keys(&self, keys: &[Key], mut visit: impl FnMut(&mut Row) -> Result<()>) -> Result<()> {
        let columns: Vec<_> = key_positions(&self.def).into_iter().filter_map(|at| stored(&self.def).nth(at)).collect();
        for chunk in keys.chunks(CHUNK) {
            // In hexadecimal, since the bytes need not be valid in the session's encoding.
            let list = |at: usize| {
                let values = chunk
                    .iter()
                    .map(|key| key[at].as_ref().map_or("NULL".into(), |text| format!("x{}", hex::encode(&**text))));
                sql!("'{{{}}}'::text[]", Sql::trusted(values.collect::<Vec<_>>().join(",")))
            };
            let typed = |(at, column): (usize, &&ColumnDef)| {
                sql!("convert_from(decode(substr(k{at}, 2), 'hex'), {})::{}", self.encoding.sql(), column.type_name, at)
            };
            let condition = sql!(
                "({}) in (select {} from unnest({}) k({}))",
                columns.iter().map(|column| sql!("t.{}", quote(&column.name))).joined(", "),
                columns.iter().enumerate().map(typed).joined(", "),
                (0..columns.len()).map(list).joined(", "),
                (0..columns.len()).map(|at| sql!("k{at}", at)).joined(", ")
            );
            self.read(&condition, &"true".into(), &mut visit)?;
        }
        Ok(())
    }
}

fn in_chunks(places: impl Iterator<Item = u64>, mut work: impl FnMut(&[Place]) -> Result<()>) -> Result<()> {
    let mut places = places.map(Place).peekable();
    while places.peek().is_some() {
        work(&places.by_ref().take(CHUNK).collect::<Vec<_>>())?;
    }
    Ok(())
}

fn parse(line: &[u8], row: &mut Row) -> Option<()> {
    let mut fields = line.splitn(3, |byte| *byte == b'\t');
    row.place = Place::parse(str::from_utf8(fields.next()?).ok()?)?;
    row.writer = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let (has_values, rest) = fields.next()?.split_first()?;
    row.line.clear();
    if *has_values == b'1' {
        row.line.extend(rest.strip_prefix(b"\t").unwrap_or(rest));
    }
    Some(())
}
