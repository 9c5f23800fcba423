//! A command can change what a table's rows are known by, and sends no row change. Marks then no longer find their rows,
//! so any row that holds a bad value may be a damaged one.

use super::{Damage, DamagedRows, INSERTED, bit};
use crate::error::Result;
use crate::model::{Catalog, ColumnDef, EventId, Op, SentRow, Value, hash};

fn bad_value(row: &SentRow, column: &ColumnDef, value: &Value) -> u128 {
    hash(u64::from(row.top.oid) << 16 | column.number as u64, [value])
}

impl Damage {
    pub(super) fn is_unmarked(&self, at: EventId) -> bool {
        self.unmarked_from.is_some_and(|from| from < at)
    }

    /// Whether none of the rows that the selection updated may be left.
    pub(super) fn may_be_gone(&self) -> bool {
        self.rows <= self.purged_unmarked
    }
}

impl DamagedRows {
    /// For a selected change: keeps its values, if such a command is to come.
    pub(super) fn note_unmarking(&mut self, catalog: &Catalog, row: &SentRow) -> Result<()> {
        let (leaf, damage) = (row.change.layout.table, self.tables.entry(row.top.oid).or_default());
        if damage.marked.insert(leaf) {
            let changes = [leaf, row.top.oid].into_iter().filter_map(|table| catalog.next_identity(table, row.id));
            damage.unmarked_from = changes.map(|version| version.since).chain(damage.unmarked_from).min();
        }
        let followed = self.followed.as_mut().expect("rows are followed");
        for column in row.changed().take_while(|_| damage.unmarked_from.is_some()) {
            let Some(value) = row.written(column.number) else { continue };
            followed.values.set(bad_value(row, column, value), 1)?;
        }
        Ok(())
    }

    /// For a later change: the marks that its row may have had.
    pub(super) fn possible_marks(&mut self, catalog: &Catalog, row: &SentRow) -> Result<u64> {
        let (table, followed) = (row.top.oid, self.followed.as_mut().expect("rows are followed"));
        let damage = self.tables.entry(table).or_default();
        let Some(before) = row.change.before.as_ref().filter(|_| damage.is_unmarked(row.id)) else { return Ok(0) };
        let mut marks = 0;
        for column in damage.columns.iter().filter_map(|number| row.top.column(*number)).filter(|_| damage.rows > 0) {
            let Some(value) = row.value(before, column.number) else { continue };
            if self.deltas.contains(&(table, column.number))
                || catalog.is_respelled(table, column.number, self.start..row.id)
                || followed.values.get(bad_value(row, column, value))? != 0
            {
                marks |= bit(column);
            }
        }
        if row.op() != Op::Delete {
            return Ok(marks);
        }
        damage.purged_unmarked += u64::from(marks != 0);
        Ok(if marks == 0 && damage.has_inserts { INSERTED } else { marks })
    }
}
