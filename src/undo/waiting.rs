//! Estimates how long an undo would keep the application's writes waiting.
//!
//! The costs are those of the benchmark's machine, in microseconds for a row of `ROW_BYTES`.

use super::evaluate::UndoSession;
use crate::ddl::Online;
use crate::error::Result;
use crate::jobs::{PlanRequest, WriterWait};
use crate::model::Oid;

const ROW_BYTES: f64 = 100.0;
const UPDATE: f64 = 4.0;
const DELETE: f64 = 2.0;
const INSERT: f64 = 0.7;
const INDEX_ENTRY: f64 = 1.2;
/// For a command that rewrites a table, or builds an index on it.
const PASS: f64 = 0.7;

/// Above this, batches are offered that each take a tenth of it.
const LONG_MILLISECONDS: u64 = 1000;

/// With its partitions.
#[derive(Default)]
struct Size {
    rows: f64,
    bytes: f64,
    indexes: f64,
}

impl UndoSession<'_> {
    fn size(&self, table: Oid) -> Result<Size> {
        let sql = "select coalesce(sum(greatest(reltuples, 0)), 0)::float8, coalesce(sum(pg_table_size(oid)), 0)::float8,
                          coalesce(max((select count(*) from pg_index where indrelid = c.oid)), 0)::float8
                   from pg_class c where relkind = 'r' and (oid = $1 or oid in (select relid from pg_partition_tree($1::oid)))";
        let found = self.session.row(sql, &[&table])?;
        let (rows, bytes, indexes): (f64, f64, _) = (found.get(0), found.get(1), found.get(2));
        Ok(Size { rows: if rows > 0.0 { rows } else { bytes / ROW_BYTES }, bytes, indexes })
    }

    fn microseconds(&self) -> Result<f64> {
        let (mut total, mut largest) = (0.0, 0.0_f64);
        for table in self.stage.active() {
            let [inserts, updates, deletes] =
                [&table.inserts, &table.updates, &table.deletes].map(|own| own.len() as f64);
            let size = if table.shape.live { self.size(table.shape.oid)? } else { Size::default() };
            // An old version of each row is probably still there.
            let width = (size.bytes / size.rows.max(inserts + updates + deletes) / (2.0 * ROW_BYTES)).clamp(1.0, 100.0);
            total += width * (updates * UPDATE + deletes * DELETE + inserts * INSERT);
            total += (updates + inserts) * size.indexes * INDEX_ENTRY;
            largest = largest.max(inserts);
        }
        if self.spec.request.batch_rows.is_some() {
            return Ok(total);
        }
        let (script, diff) = (&self.schema_plan.script, &self.schema_plan.schema_mapping.diff);
        for table in script.locks.keys() {
            let size = self.size(*table)?;
            let moves = script.moves.iter().any(|own| own.1 == *table);
            let rewrites = diff.retype.keys().filter(|column| column.1 == *table).count() + usize::from(moves);
            total += rewrites as f64 * (size.bytes / ROW_BYTES + size.rows * size.indexes) * PASS;
            largest = largest.max(size.rows);
        }
        let builds = script.after.iter().flat_map(|own| &own.online).filter(|own| matches!(own, Online::Concurrent(_)));
        Ok(total + builds.count() as f64 * largest * PASS)
    }

    /// `None` if it only inserts rows, for which nobody waits.
    pub fn writer_wait(&self) -> Result<Option<WriterWait>> {
        if self.locks.is_empty() && self.stage.active().all(|table| table.updates.len() + table.deletes.len() == 0) {
            return Ok(None);
        }
        let (request, rows) = (&self.spec.request, self.stage.rows().len().max(1));
        let share = request.batch_rows.map_or(1.0, |batch| batch.min(rows) as f64 / rows as f64);
        let milliseconds = (self.microseconds()? * share / 1000.0) as u64;
        let is_offered = milliseconds > LONG_MILLISECONDS
            && request.batch_rows.is_none()
            && self.undos.source.has_every_transaction()
            && !self.stage.active().any(|table| table.is_tied())
            && self.obstacle_to_batches().is_none();
        let batched = || {
            let most = (rows * LONG_MILLISECONDS / 10 / milliseconds).max(1);
            let unit = 10_u64.pow(most.ilog10());
            let columns_last = request.columns_last || !self.schema_plan.schema_mapping.diff.order.moved.is_empty();
            let batch_rows = Some(if rows > 1 { most / unit * unit } else { 10_000 });
            self.spec.as_typed(PlanRequest { batch_rows, columns_last, ..request.clone() }).map(|own| own.command())
        };
        Ok(Some(WriterWait { milliseconds, batched_command: is_offered.then(batched).transpose()? }))
    }
}
