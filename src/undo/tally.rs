//! Counts and lists the repairs of an undo. For a large plan that is best done while its rows are first staged.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use roaring::{RoaringBitmap, RoaringTreemap};

use super::plan::{Row, UndoFold};
use crate::apply::{Repairs, Table};
use crate::error::Result;
use crate::jobs::{Listing, Renumbered, Repair, TableRepairs, chosen, shorten};
use crate::model::{Catalog, Counts, Image, Oid, Op};
use crate::postgres::Session;
use crate::repair::{RowRepair, TableShape, unknown};
use crate::spill::RowId;

pub const SAMPLE: usize = 10;
const MAPPED: usize = 1000;

#[derive(Clone, Default)]
pub struct Tally {
    pub rows: u64,
    pub tables: Vec<TableRepairs>,
    pub sample: Vec<Repair>,
    pub renumbered: Vec<Renumbered>,
    pub idle_writes: RoaringTreemap,
    /// The rows that have a conflict, settled or not.
    pub conflicting: RoaringBitmap,
    printers: BTreeMap<Oid, Printer>,
    line: Vec<u8>,
}

/// A fold that tallies each row as the stage first asks for it.
pub struct CountingRepairs<'a> {
    pub fold: &'a mut UndoFold,
    pub tally: &'a mut Tally,
    pub listing: Option<&'a mut Listing>,
    pub last: RowId,
}

impl Repairs for CountingRepairs<'_> {
    fn row_repair(&mut self, id: RowId) -> Result<(Oid, RowRepair)> {
        let mut row = self.fold.row(id)?;
        let row_repair = self.fold.repair_of(&mut row);
        if id > self.last {
            self.last = id;
            self.tally.take(self.fold, (id, &row), &row_repair, self.listing.as_deref_mut())?;
        }
        Ok((row.table, row_repair))
    }

    fn table(&mut self, session: &Session, catalog: &Catalog, table: Oid) -> Result<Table> {
        self.fold.table(session, catalog, table)
    }
}

/// Writes one table's [`Repair`]s as JSON. serde would escape the same names anew for each row.
#[derive(Clone)]
struct Printer {
    shape: Arc<TableShape>,
    opening: String,
    names: Vec<String>,
}

impl Printer {
    fn new(shape: &Arc<TableShape>) -> Self {
        let quoted = |name: &str| serde_json::Value::from(name).to_string();
        Self {
            shape: shape.clone(),
            opening: format!(r#"{{"table":{},"op":""#, quoted(&shape.name)),
            names: shape.column_plans.iter().map(|column_plan| quoted(&column_plan.name) + ":").collect(),
        }
    }

    /// `parts` are the key, the current values and the restored ones.
    fn repair(&self, op: Op, parts: [(Option<&Image>, &[usize]); 3], out: &mut Vec<u8>) -> Result<()> {
        out.clear();
        out.extend(self.opening.as_bytes());
        out.extend(op.name().as_bytes());
        for (field, (image, columns)) in [r#"","key":"#, r#","current":"#, r#","restored":"#].into_iter().zip(parts) {
            out.extend(field.as_bytes());
            match image {
                Some(image) => self.values(image, columns, out)?,
                None => out.extend(b"null"),
            }
        }
        out.push(b'}');
        Ok(())
    }

    fn values(&self, image: &Image, columns: &[usize], out: &mut Vec<u8>) -> Result<()> {
        let is_special = |byte: u8| !(b' '..0x7f).contains(&byte) | (byte == b'"') | (byte == b'\\');
        out.push(b'{');
        for (at, value) in chosen(image, columns) {
            out.extend(self.names[at].as_bytes());
            match value
                .as_ref()
                .filter(|text| !text.is_large())
                .filter(|text| !text.iter().fold(false, |any, byte| any | is_special(*byte)))
            {
                Some(plain) => {
                    out.push(b'"');
                    out.extend_from_slice(plain);
                    out.push(b'"');
                }
                None => serde_json::to_writer(&mut *out, &unknown::readable(value, self.shape.encoding))?,
            }
            out.push(b',');
        }
        out.pop_if(|last| *last == b',');
        out.push(b'}');
        Ok(())
    }
}

impl Tally {
    pub fn take(
        &mut self,
        fold: &UndoFold,
        (id, row): (RowId, &Row),
        row_repair: &RowRepair,
        listing: Option<&mut Listing>,
    ) -> Result<()> {
        self.conflicting.extend((!row_repair.conflicts.is_empty()).then_some(id));
        let Some(op) = row_repair.op() else { return Ok(()) };
        let shape = fold.shape(row.table);
        for (line, shift) in fold.renumbering.shifts() {
            shape.position_of(line).into_iter().for_each(|column| self.renumbered(shape, (column, shift), row_repair));
        }
        self.idle_writes.extend(row.idle_write.map(|xid| xid.0));
        self.repair(shape, (op, row_repair), &fold.rules.standing.touched, listing)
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

    fn renumbered(&mut self, shape: &TableShape, (column, shift): (usize, i128), row_repair: &RowRepair) {
        let Some((current, target)) = row_repair.current.as_ref().zip(row_repair.wanted.as_ref()) else {
            return;
        };
        if !row_repair.changes(column) {
            return;
        }
        let all = &mut self.renumbered;
        let at = all.iter().position(|known| known.table == shape.name).unwrap_or_else(|| {
            let table = shape.name.clone();
            let column = shape.column_plans[column].name.clone();
            all.push(Renumbered { table, column, shift: shift.to_string(), rows: 0, mapping: Vec::new() });
            all.len() - 1
        });
        all[at].rows += 1;
        if all[at].mapping.len() < MAPPED {
            all[at]
                .mapping
                .push([current, target].map(|image| shape.encoding.text(&image[column]).unwrap_or_default()));
        }
    }

    fn repair(
        &mut self,
        shape: &Arc<TableShape>,
        (op, row_repair): (Op, &RowRepair),
        touched: &BTreeSet<(Oid, i16)>,
        listing: Option<&mut Listing>,
    ) -> Result<()> {
        self.rows += 1;
        let changed: Vec<usize> =
            (0..shape.columns.len()).filter(|column| op == Op::Update && row_repair.changes(*column)).collect();
        let table = self.table(&shape.name);
        table.counts.add(op, 1);
        for name in changed.iter().map(|column| &shape.column_plans[*column].name) {
            table.columns.extend((!table.columns.contains(name)).then(|| name.clone()));
        }
        if listing.is_none() && self.sample.len() >= SAMPLE {
            return Ok(());
        }
        let current = row_repair.current.as_ref();
        let mut restored = row_repair.wanted.as_ref().map(Cow::Borrowed);
        for (at, _) in shape.columns.iter().enumerate().filter(|(_, own)| touched.contains(&(shape.oid, own.number))) {
            restored.iter_mut().for_each(|image| image.to_mut()[at] = Some(shape.encoding.value("now")));
        }
        let restored = restored.as_deref();
        let parts = [(current.or(restored), &shape.key[..]), (current, &changed), (restored, &changed)];
        let printer = self.printers.entry(shape.oid).or_insert_with(|| Printer::new(shape));
        // A job that is evaluated anew may find other columns.
        if !Arc::ptr_eq(&printer.shape, shape) {
            *printer = Printer::new(shape);
        }
        printer.repair(op, parts, &mut self.line)?;
        listing.map(|listing| listing.push_json(&self.line)).transpose()?;
        if self.sample.len() < SAMPLE {
            let mut repair: Repair = serde_json::from_slice(&self.line)?;
            shorten([Some(&mut repair.key), repair.current.as_mut(), repair.restored.as_mut()]);
            self.sample.push(repair);
        }
        Ok(())
    }
}
