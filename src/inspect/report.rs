//! What a selection holds: when, which tables and columns, how many rows, who, and what looks like damage.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::distinct_rows::MOST_CHANGES;
use super::reader::Reader;
use super::suspects::Suspect;
use crate::error::Result;
use crate::model::{Author, Counts, EventId, Lsn, Oid, Op, Transaction, Xid};
use crate::select::Selection;

const LISTED_AUTHORS: usize = 100;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Commit {
    pub xid: Xid,
    pub lsn: Lsn,
    pub time: DateTime<Utc>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ColumnReport {
    pub column: String,
    /// The rows in which an update changed it.
    pub rows: u64,
}

/// A partition counts as its top table.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct TableReport {
    pub table: String,
    pub rows: u64,
    /// The changes to them.
    #[serde(flatten)]
    pub counts: Counts,
    pub truncated: bool,
    /// A schema change concerned it.
    pub altered: bool,
    pub columns: Vec<ColumnReport>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct AuthorReport {
    #[serde(flatten)]
    pub author: Author,
    /// Row changes, counted only with attribution.
    pub rows: u64,
    pub schema_changes: u64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Report {
    /// The first and the last transaction with selected work. Null if there is none.
    pub began: Option<Commit>,
    pub ended: Option<Commit>,
    /// A row that changed twice counts once, here and in the tables and columns, as long as `rows_are_distinct`.
    pub rows: u64,
    /// False for a selection of more than 500,000 changes.
    pub rows_are_distinct: bool,
    pub changes: u64,
    /// Those with the most rows first.
    pub tables: Vec<TableReport>,
    /// Up to 100, in the same order.
    pub authors: Vec<AuthorReport>,
    pub rows_without_author: u64,
    /// The likeliest first.
    pub suspects: Vec<Suspect>,
    /// How many more there are than the limit.
    pub more_suspects: u64,
}

impl From<&Transaction> for Commit {
    fn from(txn: &Transaction) -> Self {
        Self { xid: txn.xid, lsn: txn.lsn, time: txn.time }
    }
}

impl Reader<'_> {
    pub fn report(&mut self, selection: (&Selection, &[Selection]), limit: usize) -> Result<Report> {
        let summary_filter = self.summary_filter(selection)?;
        let mut leaves: BTreeMap<Oid, (TableReport, BTreeMap<i16, u64>)> = BTreeMap::new();
        let (mut authors, mut rows_without_author) = (BTreeMap::<Author, (u64, u64)>::new(), 0);
        let matched = self.pieces(&summary_filter, |_| true, &mut |piece| {
            let (table, columns) = leaves.entry(piece.table).or_default();
            table.counts.add(piece.op, piece.rows);
            table.truncated |= piece.op == Op::Truncate;
            table.altered |= piece.op == Op::Ddl;
            piece.columns.iter().for_each(|(column, rows)| *columns.entry(*column).or_default() += rows);
            let rows = if matches!(piece.op, Op::Truncate | Op::Ddl) { 0 } else { piece.rows };
            match piece.author.map(|author| (authors.get_mut(author), author)) {
                Some((Some((known, _)), _)) => *known += rows,
                Some((None, author)) => _ = authors.insert(author.clone(), (rows, 0)),
                None => rows_without_author += rows,
            }
        })?;
        let found = self.suspects(&summary_filter, matched.as_ref(), limit)?;
        for (author, commands) in found.commanders {
            // A command does not give the address.
            let is_same = |known: &&Author| {
                author.address.is_none() && (&known.role, &known.application) == (&author.role, &author.application)
            };
            let alike: Vec<_> = authors.keys().filter(is_same).collect();
            let author = if let [only] = alike[..] { only.clone() } else { author };
            authors.entry(author).or_default().1 += commands;
        }
        let mut authors: Vec<_> = authors
            .into_iter()
            .map(|(author, (rows, schema_changes))| AuthorReport { author, rows, schema_changes })
            .collect();
        authors.sort_by_key(|author| Reverse((author.rows, author.schema_changes)));
        authors.truncate(LISTED_AUTHORS);

        let changes = leaves.values().map(|(table, _)| table.counts.total()).sum();
        let distinct = (changes <= MOST_CHANGES).then(|| self.distinct_rows(&summary_filter)).transpose()?;
        let catalog = self.view.catalog();
        let mut roots: BTreeMap<String, (TableReport, BTreeMap<String, u64>)> = BTreeMap::new();
        for (leaf, (own, columns)) in leaves.into_iter().filter(|(leaf, _)| *leaf != 0) {
            let (sum, named) = roots.entry(catalog.name(catalog.root(leaf))).or_default();
            own.counts.by_op().into_iter().for_each(|(op, rows)| sum.counts.add(op, rows));
            sum.truncated = sum.truncated || own.truncated;
            sum.altered = sum.altered || own.altered;
            columns
                .into_iter()
                .for_each(|(number, rows)| *named.entry(catalog.column_name(leaf, number)).or_default() += rows);
        }
        let finish = |(table, (report, columns)): (String, (TableReport, BTreeMap<String, u64>))| {
            let own = distinct.as_ref().and_then(|distinct| distinct.get(&table));
            let counted = |(column, changes): (String, u64)| {
                let rows =
                    own.and_then(|own| own.by_column.get(&column)).map_or(changes, |rows| rows.len().min(changes));
                ColumnReport { column, rows }
            };
            let rows = own.map_or(report.counts.total(), |own| own.all.len());
            let mut columns: Vec<_> = columns.into_iter().map(counted).collect();
            columns.sort_by_key(|column| Reverse(column.rows));
            TableReport { table, rows, columns, ..report }
        };
        let mut tables: Vec<_> = roots.into_iter().map(finish).collect();
        tables.sort_by_key(|table| Reverse((table.rows, table.counts.total())));
        self.warn(summary_filter.lapses(&self.view));
        let mut end = |newest| {
            Ok::<_, crate::error::Error>(
                self.find(&summary_filter, 0..EventId::MAX, newest, 1)?.first().map(|txn| Commit::from(&**txn)),
            )
        };
        Ok(Report {
            began: end(false)?,
            ended: end(true)?,
            rows: tables.iter().map(|table| table.rows).sum(),
            rows_are_distinct: distinct.is_some(),
            changes,
            tables,
            authors,
            rows_without_author,
            suspects: found.suspects,
            more_suspects: found.more,
        })
    }
}
