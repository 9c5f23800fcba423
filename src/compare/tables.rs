//! Pairs the source's tables with the target's, and walks each pair in the order of its keys' digests.
//!
//! The servers sort, and send only digests. The values of the rows that differ are read by their addresses, under the
//! same snapshots, so memory does not grow with a table.

use std::cmp::Ordering;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use crate::apply::printed;
use crate::error::Result;
use crate::model::run_as::RunAs;
use crate::model::sql::{Joined, Sql, quote, sql};
use crate::model::{Encoding, Image, Oid, copy_text};
use crate::postgres::Session;
use crate::redo::plan::{Binding, Feed, TargetTable};
use crate::repair::TableShape;

const FETCH_ROWS: usize = 10_000;
/// Differing rows whose values are read at once.
const CHUNK: usize = 200;

pub struct Pair {
    pub binding: Rc<Binding>,
    /// For the source and the target.
    readers: [RunAs; 2],
}

/// One row that differs, in the target's columns.
pub struct Difference {
    /// The digest of its key, or of all of it if it has none.
    pub digest: u128,
    pub source: Option<Image>,
    pub target: Option<Image>,
}

type Address = (Oid, Sql);

struct Seen {
    key: u128,
    values: u128,
    address: Address,
}

/// One side's table, and SQL for the columns that are compared.
struct Side<'a> {
    session: &'a Session,
    reader: &'a RunAs,
    relation: Sql,
    encoding: Encoding,
    columns: Vec<Sql>,
    waiting: VecDeque<Seen>,
    is_open: bool,
}

fn digest(values: impl IntoIterator<Item = Sql>) -> Sql {
    sql!("substr(sha256(convert_to({}::text, pg_client_encoding())), 1, 16)", printed(values))
}

impl<'a> Side<'a> {
    fn open(
        (session, reader): (&'a Session, &'a RunAs),
        shape: &TableShape,
        columns: Vec<Sql>,
        key: &[usize],
    ) -> Result<Self> {
        let relation = sql!(
            "{}{} {}",
            if shape.def.partitioned { "" } else { "only " },
            shape.quoted_name,
            quote(&shape.def.name)
        );
        let all = digest(columns.clone());
        let (key, values) = if key.is_empty() {
            (all, "null::bytea".into())
        } else {
            (digest(key.iter().map(|at| columns[*at].clone())), all)
        };
        let sql =
            sql!("select {key}, {values}, tableoid, ctid::text from {relation} order by 1", key, values, relation);
        let sql = reader.query(&sql, &["bytea", "bytea", "oid", "text"], 0);
        reader.scope(session, || session.execute(sql!("declare walback_rows no scroll cursor for {sql}", sql), &[]))?;
        Ok(Self {
            session,
            reader,
            relation,
            encoding: shape.encoding,
            columns,
            waiting: VecDeque::new(),
            is_open: true,
        })
    }

    fn peek(&mut self) -> Result<Option<u128>> {
        if self.waiting.is_empty() && self.is_open {
            let number = |bytes: Option<&[u8]>| {
                bytes.and_then(<[u8]>::first_chunk).map_or(0, |bytes| u128::from_be_bytes(*bytes))
            };
            let fetch = sql!("fetch {FETCH_ROWS} from walback_rows", FETCH_ROWS);
            let rows = self.reader.scope(self.session, || self.session.query(&fetch, &[]))?;
            let seen = |row: &tokio_postgres::Row| Seen {
                key: number(row.get(0)),
                values: number(row.get(1)),
                address: (row.get(2), row.get(3)),
            };
            self.waiting.extend(rows.iter().map(seen));
            self.is_open = rows.len() == FETCH_ROWS;
            if !self.is_open {
                self.session.run("close walback_rows")?;
            }
        }
        Ok(self.waiting.front().map(|seen| seen.key))
    }

    fn read<'b>(&self, addresses: impl Iterator<Item = &'b Address>) -> Result<BTreeMap<Address, Image>> {
        let (listed, mut found): (Vec<_>, _) = (addresses.collect(), BTreeMap::new());
        let tids = listed.iter().map(|(_, tid)| sql!("\"{tid}\"", tid)).joined(",");
        let rows = listed.iter().map(|(table, tid)| sql!("({table}::oid, '{tid}'::tid)", table, tid)).joined(", ");
        let columns: Sql = self.columns.iter().map(|column| sql!(", ({})[1]", printed([column.clone()]))).collect();
        let sql = sql!(
            "select tableoid, ctid{columns} from {} where ctid = any('{{{tids}}}') and (tableoid, ctid) in (values {rows})",
            self.relation,
            columns,
            tids,
            rows
        );
        let sql = sql!(
            "copy ({}) to stdout{}",
            self.reader.query(&sql, &vec!["text"; self.columns.len() + 2], 0),
            self.encoding.copy_options()
        );
        let mut take = |line: bytes::Bytes| {
            let mut image =
                copy_text::decode_line(&line, self.columns.len() + 2).expect("the server writes whole rows");
            let [table, tid] = [0, 1].map(|at| crate::model::ascii(&image[at]).unwrap_or_default().to_owned());
            found.insert((table.parse().unwrap_or_default(), Sql::trusted(tid)), image.split_off(2));
            Ok(())
        };
        (!listed.is_empty())
            .then(|| self.reader.scope(self.session, || self.session.copy_out(&sql, &mut take)))
            .transpose()?;
        Ok(found)
    }
}

impl Pair {
    /// Both sessions must still be able to write.
    pub fn new(binding: Rc<Binding>, [source, target]: [&Session; 2]) -> Result<Self> {
        let target_table = binding.target_table().expect("only such tables are paired");
        let from_source = match target_table.feeds.iter().any(|feed| feed.computed.is_some()) {
            true => RunAs::owner_of(source, binding.source.oid)?,
            false => RunAs::reader(source, binding.source.oid)?,
        };
        let from_target = RunAs::reader(target, target_table.shape.oid)?;
        from_source.prepare(source)?;
        from_target.prepare(target)?;
        Ok(Self { binding, readers: [from_source, from_target] })
    }

    pub fn target_table(&self) -> &TargetTable {
        self.binding.target_table().expect("only such tables are paired")
    }

    /// Whether a key prints in the target as it does in the journal.
    pub fn is_keyed_alike(&self) -> bool {
        let TargetTable { shape, feeds, .. } = self.target_table();
        let is_whole = |at: usize| [20, 21, 23].contains(&shape.columns[at].form.base);
        self.binding.is_compared() && shape.key.iter().all(|at| feeds[*at].exact || is_whole(*at))
    }

    /// The target's columns as SQL over the source's.
    fn source_columns(&self) -> Vec<Sql> {
        let target_table = self.target_table();
        let source = &self.binding.source;
        let own = |at: usize| quote(&source.columns[at].name);
        let column = |(feed, column): (&Feed, &crate::model::ColumnDef)| {
            let value = match (feed.direct, &feed.computed) {
                (Some(at), _) if feed.exact => return own(at),
                (Some(at), _) => own(at),
                (None, computed) => {
                    let computed = computed.as_ref().expect("the column has a feed");
                    let inputs: Vec<_> =
                        computed.inputs.iter().map(|(at, name)| sql!("{} as {}", own(*at), quote(name))).collect();
                    sql!(
                        "(select ({}\n) from (select {}) {})",
                        computed.expression,
                        inputs.joined(", "),
                        quote(&source.def.name)
                    )
                }
            };
            // The source may lack a type of the target's, and a length would hide a value that is too long for it.
            let is_cast = column.type_id < 16384 && ![1042, 1043].contains(&column.type_id);
            if is_cast { sql!("{value}::{}", column.type_name, value) } else { value }
        };
        target_table.feeds.iter().zip(&target_table.shape.columns).map(column).collect()
    }

    /// Visits the differences in the order of their digests, and counts each side's rows. Both need an open transaction.
    pub fn walk(
        &self,
        [source, target]: [&Session; 2],
        visit: &mut dyn FnMut(Difference) -> Result<()>,
    ) -> Result<[u64; 2]> {
        let shape = &self.target_table().shape;
        let names = shape.columns.iter().map(|column| quote(&column.name)).collect();
        let mut ours = Side::open((source, &self.readers[0]), &self.binding.source, self.source_columns(), &shape.key)?;
        let mut theirs = Side::open((target, &self.readers[1]), shape, names, &shape.key)?;
        let mut counts = [0; 2];
        let mut differing = Vec::new();
        loop {
            let order = match (ours.peek()?, theirs.peek()?) {
                (Some(own), Some(other)) => Some(own.cmp(&other)),
                (own, other) => own.map(|_| Ordering::Less).or(other.map(|_| Ordering::Greater)),
            };
            let own = order.filter(|order| order.is_le()).and_then(|_| ours.waiting.pop_front());
            let other = order.filter(|order| order.is_ge()).and_then(|_| theirs.waiting.pop_front());
            counts = [counts[0] + u64::from(own.is_some()), counts[1] + u64::from(other.is_some())];
            if own.as_ref().map(|seen| seen.values) != other.as_ref().map(|seen| seen.values) {
                differing.push((own, other));
            }
            if differing.len() >= CHUNK || order.is_none() {
                let mut own_rows = ours.read(differing.iter().filter_map(|(own, _)| Some(&own.as_ref()?.address)))?;
                let mut other_rows =
                    theirs.read(differing.iter().filter_map(|(_, other)| Some(&other.as_ref()?.address)))?;
                for (own, other) in differing.drain(..) {
                    let digest = own.as_ref().or(other.as_ref()).expect("one side has it").key;
                    let source = own.and_then(|seen| own_rows.remove(&seen.address));
                    visit(Difference {
                        digest,
                        source,
                        target: other.and_then(|seen| other_rows.remove(&seen.address)),
                    })?;
                }
            }
            if order.is_none() {
                return Ok(counts);
            }
        }
    }
}
