//! Later triggers that read damaged rows, and later rows that refer to damaged keys.

use super::{DamagedRows, INSERTED, bit, counts_in, value_key};
use crate::doubt::Repair;
use crate::doubt::findings::{Doubt, DoubtKind, Findings};
use crate::error::Result;
use crate::model::{Catalog, ColumnDef, Oid, SentRow, Transaction};

impl DamagedRows {
    /// A trigger that read damaged rows for this one, or a damaged key that it refers to.
    pub(super) fn find_readers(
        &mut self,
        catalog: &Catalog,
        (txn, row): (&Transaction, &SentRow),
        found: &mut Findings,
    ) -> Result<()> {
        let readers = self.readers(catalog, row.change.layout.table, txn.events.start).to_vec();
        let followed = self.followed.as_mut().expect("rows are followed");
        for (trigger, read) in readers.iter().filter(|(trigger, _)| trigger.1.fires_for(row)) {
            let ((name, code), damage) = (&**trigger, &self.tables[read]);
            let Some(def) = catalog.def_at(*read, row.id) else { continue };
            let reads_damage = damage
                .columns
                .iter()
                .filter_map(|number| def.column(*number))
                .any(|column| code.mentions(&column.name));
            let lookups: Vec<_> =
                code.lookups.iter().filter(|(column, _)| def.column_named(column).is_some()).collect();
            let mut is_hit = lookups.is_empty() || damage.is_emptied;
            for (column, own) in lookups {
                let number = def.column_named(column).map_or(0, |own| own.number);
                is_hit |= catalog.is_respelled(*read, number, self.start..row.id);
                for value in row.images().filter_map(|image| row.named(image, own)) {
                    is_hit |= followed.values.get(value_key(*read, column, value))? != 0;
                }
            }
            if is_hit && (reads_damage || damage.has_inserts || damage.has_deletes || damage.is_emptied) {
                let written = catalog
                    .current()
                    .find(|table| code.writes(table).next().is_some())
                    .map_or(row.top, |table| &**table);
                let problem = format!("holds what {name} later worked out from damaged rows of {}", def.qualified());
                found.add(
                    &Doubt::new(DoubtKind::DerivedValue, format!("table {}", written.qualified()), problem),
                    txn.xid,
                    Some(row),
                );
            }
        }
        let Some(after) = row.change.after.as_ref().filter(|_| self.repair == Repair::Redo) else { return Ok(()) };
        for (reference, n) in
            followed.references.iter().zip(0_u128..).filter(|(reference, _)| reference.child == row.top.oid)
        {
            let old = row.change.before.as_ref().and_then(|before| row.link(before, &reference.columns));
            let parent = self.tables.get(&reference.parent);
            let is_unknown = parent.is_some_and(|damage| damage.has_moved_keys && damage.is_unmarked(row.id));
            if let Some(new) = row.link(after, &reference.columns).filter(|new| old != Some(*new))
                && (is_unknown || followed.values.get(new ^ n)? != 0)
            {
                let problem = format!(
                    "later referred to keys that the work which is left out gave to rows of {}",
                    catalog.name(reference.parent)
                );
                found.add(
                    &Doubt::new(DoubtKind::ReferenceMoved, format!("table {}", row.top.qualified()), problem),
                    txn.xid,
                    Some(row),
                );
            }
        }
        Ok(())
    }

    /// A trigger that named a damaged cell of its own row, and then wrote. One that takes the row whole only keeps a record.
    pub(super) fn find_derived(
        &self,
        catalog: &Catalog,
        (txn, row): (&Transaction, &SentRow),
        marks: u64,
        found: &mut Findings,
    ) {
        if marks == 0 || marks & INSERTED != 0 {
            return;
        }
        let is_damaged = |name: &String| {
            row.top
                .column_named(name)
                .is_some_and(|column| marks & bit(column) != 0 && row.changed().all(|own| own != column))
        };
        for trigger in
            self.triggers.of(catalog, row.change.layout.table, row.id).iter().filter(|own| own.1.fires_for(row))
        {
            let (name, code) = &**trigger;
            let sets_own = code.assigns.iter().any(|(assigned, sources)| {
                let is_sound = |column: &ColumnDef| column.name == *assigned && marks & bit(column) == 0;
                sources.iter().any(is_damaged) && row.changed().any(is_sound)
            });
            let is_just_this = |table: &Oid| {
                *table == row.change.layout.table
                    && counts_in(catalog, txn, catalog.root_at(*table, row.id)).total() == 1
            };
            let mut others = txn
                .tables()
                .filter(|table| !is_just_this(table) && !self.left_alone.contains(table))
                .filter_map(|table| catalog.def_at(catalog.root_at(table, row.id), row.id));
            let other =
                others.find(|table| code.writes(table).next().is_some() && code.own_columns.iter().any(is_damaged));
            if let Some(written) = other.map(|table| &**table).or(sets_own.then_some(row.top)) {
                let problem =
                    format!("holds what {name} later worked out from damaged rows of {}", row.top.qualified());
                found.add(
                    &Doubt::new(DoubtKind::DerivedValue, format!("table {}", written.qualified()), problem),
                    txn.xid,
                    Some(row),
                );
            }
        }
    }
}
