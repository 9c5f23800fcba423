//! Counts and lists the repairs of an undo. For a large plan that is best done while its rows are first staged.

use std::borrow::Cow;

use roaring::{RoaringBitmap, RoaringTreemap};
use serde::Serialize;

use super::documents::{Renumbered, Repair, TableRepairs, Values};
use super::listing::Listing;
use crate::apply::{Repairs, Table};
use crate::error::Result;
use crate::model::{Catalog, Counts, Image, Oid, Op, text};
use crate::plan::{Fold, Row, RowId, Shape, Verdict, unknown};
use crate::postgres::Session;

pub const SAMPLE: usize = 10;
const MAPPED: usize = 1000;
const SAMPLE_CHARS: usize = 200;

#[derive(Clone, Default)]
pub struct Tally {
    pub rows: u64,
    pub tables: Vec<TableRepairs>,
    pub sample: Vec<Repair>,
    pub renumbered: Vec<Renumbered>,
    pub idle_writes: RoaringTreemap,
    /// The rows that have a conflict, settled or not.
    pub conflicting: RoaringBitmap,
}

/// A fold that tallies each row as the stage first asks for it.
pub struct Tallying<'a> {
    pub fold: &'a mut Fold,
    pub tally: &'a mut Tally,
    pub listing: Option<&'a mut Listing>,
    pub last: RowId,
}

impl Repairs for Tallying<'_> {
    fn verdict(&mut self, id: RowId) -> Result<(Oid, Verdict)> {
        let mut row = self.fold.row(id)?;
        let verdict = row.verdict(self.fold.rules.policy);
        if id > self.last {
            self.last = id;
            self.tally.take(self.fold, (id, &row), &verdict, self.listing.as_deref_mut())?;
        }
        Ok((row.table, verdict))
    }

    fn table(&mut self, session: &Session, catalog: &Catalog, table: Oid) -> Result<Table> {
        self.fold.table(session, catalog, table)
    }
}

/// A [`Repair`] that copies nothing.
#[derive(Serialize)]
struct Listed<'a> {
    table: &'a str,
    op: Op,
    key: Cells<'a>,
    current: Option<Cells<'a>>,
    restored: Option<Cells<'a>>,
}

/// Some of a row's values by name, or with no `columns` all.
struct Cells<'a> {
    shape: &'a Shape,
    image: &'a Image,
    columns: &'a [usize],
}

impl Cells<'_> {
    fn named(&self) -> impl Iterator<Item = (&String, Option<Cow<'_, str>>)> {
        let wanted =
            self.image.iter().enumerate().filter(|(at, _)| self.columns.is_empty() || self.columns.contains(at));
        wanted.map(|(at, value)| (&self.shape.placements[at].name, unknown::readable(value)))
    }
}

impl Serialize for Cells<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.named())
    }
}

pub(super) fn values(shape: &Shape, image: &Image, columns: &[usize]) -> Values {
    Cells { shape, image, columns }.named().map(|(name, text)| (name.clone(), text.into())).collect()
}

pub(super) fn shorten<'a>(sets: impl IntoIterator<Item = Option<&'a mut Values>>) {
    for value in sets.into_iter().flatten().flat_map(|values| values.values_mut()) {
        if let serde_json::Value::String(text) = value
            && let Some((cut, _)) = text.char_indices().nth(SAMPLE_CHARS)
        {
            text.replace_range(cut.., "…");
        }
    }
}

impl Tally {
    pub fn take(
        &mut self,
        fold: &Fold,
        (id, row): (RowId, &Row),
        verdict: &Verdict,
        listing: Option<&mut Listing>,
    ) -> Result<()> {
        self.conflicting.extend((!verdict.conflicts.is_empty()).then_some(id));
        let Some(op) = verdict.op() else { return Ok(()) };
        let shape = fold.shape(row.table);
        for (line, shift) in fold.renumbering.shifts() {
            shape.position_of(line).into_iter().for_each(|column| self.renumbered(shape, (column, shift), verdict));
        }
        self.idle_writes.extend(row.idle_write.map(|xid| xid.0));
        self.repair(shape, op, verdict, listing)
    }

    /// Counts rows that an interrupted job had written already.
    pub fn count(&mut self, table: &str, counts: Counts) {
        self.rows += counts.total();
        let entry = self.table(table);
        counts.by_op().into_iter().for_each(|(op, n)| entry.counts.add(op, n));
    }

    fn table(&mut self, name: &str) -> &mut TableRepairs {
        let tables = &mut self.tables;
        let at = tables.binary_search_by(|known| known.table.as_str().cmp(name)).unwrap_or_else(|at| {
            tables.insert(at, TableRepairs { table: name.to_owned(), counts: Counts::default(), columns: Vec::new() });
            at
        });
        &mut tables[at]
    }

    fn renumbered(&mut self, shape: &Shape, (column, shift): (usize, i128), verdict: &Verdict) {
        let Some((current, target)) =
            verdict.current.as_ref().zip(verdict.target.as_ref()).filter(|_| verdict.changes(column))
        else {
            return;
        };
        let all = &mut self.renumbered;
        let at = all.iter().position(|known| known.table == shape.name).unwrap_or_else(|| {
            let (table, column) = (shape.name.clone(), shape.placements[column].name.clone());
            all.push(Renumbered { table, column, shift: shift.to_string(), rows: 0, mapping: Vec::new() });
            all.len() - 1
        });
        all[at].rows += 1;
        if all[at].mapping.len() < MAPPED {
            all[at].mapping.push([current, target].map(|image| text(&image[column]).unwrap_or_default()));
        }
    }

    fn repair(&mut self, shape: &Shape, op: Op, verdict: &Verdict, listing: Option<&mut Listing>) -> Result<()> {
        self.rows += 1;
        let changed: Vec<usize> =
            (0..shape.columns.len()).filter(|column| op == Op::Update && verdict.changes(*column)).collect();
        let table = self.table(&shape.name);
        table.counts.add(op, 1);
        for name in changed.iter().map(|column| &shape.placements[*column].name) {
            table.columns.extend((!table.columns.contains(name)).then(|| name.clone()));
        }
        let either = verdict.current.as_ref().or(verdict.target.as_ref()).expect("a repair has an image");
        let cells = |image, columns| Cells { shape, image, columns };
        let [current, restored] =
            [&verdict.current, &verdict.target].map(|image| image.as_ref().map(|image| cells(image, &changed[..])));
        let listed = Listed { table: &shape.name, op, key: cells(either, &shape.key), current, restored };
        listing.map(|listing| listing.push(&listed)).transpose()?;
        if self.sample.len() < SAMPLE {
            let mut repair: Repair = serde_json::from_value(serde_json::to_value(&listed)?)?;
            shorten([Some(&mut repair.key), repair.current.as_mut(), repair.restored.as_mut()]);
            self.sample.push(repair);
        }
        Ok(())
    }
}
