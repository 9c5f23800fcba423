//! Later work that wrote, copied or purged damaged rows.

use std::collections::BTreeSet;

use super::{Damage, DamagedRows, INSERTED, bit, counts_in};
use crate::doubt::Repair;
use crate::doubt::findings::{Doubt, DoubtKind, Findings};
use crate::error::Result;
use crate::model::name::shown;
use crate::model::time::is_reading_of_clock;
use crate::model::{Catalog, ColumnDef, ObjectId, Op, SentRow, TableDef, Transaction, ascii, hash};
use crate::repair::EventClasses;

impl DamagedRows {
    /// A later change to a table that has damage. `marks` are those that the row had.
    pub(super) fn judge(
        &mut self,
        catalog: &Catalog,
        (txn, row): (&Transaction, &SentRow),
        marks: u64,
        found: &mut Findings,
    ) -> Result<()> {
        let table = row.top;
        let mut add = |kind, column: Option<&ColumnDef>, problem: &str| {
            let object = column.map_or(format!("table {}", table.qualified()), |column| {
                format!("column {}.{}", table.qualified(), shown(&column.name))
            });
            found.add(&Doubt::new(kind, object, problem), txn.xid, Some(row));
        };
        let is_redo = self.repair == Repair::Redo;
        let is_damaged = |column: &&ColumnDef| marks & bit(column) != 0 && marks & INSERTED == 0;
        let whole = || hash(table.oid.into(), row.image());
        match row.op() {
            Op::Insert
                if is_redo
                    && self.followed.as_mut().expect("rows are followed").deleted_by.get(whole())? == txn.xid.0 =>
            {
                add(DoubtKind::Copied, None, "had damaged rows deleted and inserted again, with their damage")
            }
            Op::Delete if marks != 0 => {
                if let Some(archive) = self.archive(catalog, txn, row) {
                    add(DoubtKind::Copied, None, &format!("had damaged rows moved to {}", archive.qualified()));
                }
                let counts = counts_in(catalog, txn, catalog.root_at(row.change.layout.table, row.id));
                let damage = self.tables.entry(table.oid).or_default();
                if counts.inserts > 0 {
                    self.followed.as_mut().expect("rows are followed").deleted_by.set(whole(), txn.xid.0)?;
                    damage.has_inserts = true;
                } else if marks & INSERTED == 0 {
                    damage.purged += 1;
                    let is_new =
                        damage.purges.len() < 100 && damage.purges.last().is_none_or(|(xid, _)| *xid != txn.xid);
                    damage.purges.extend(is_new.then_some((txn.xid, counts.deletes)));
                }
            }
            Op::Update if table.columns.iter().any(|column| is_damaged(&column)) => {
                let is_absolute = |column: &&ColumnDef| !self.deltas.contains(&(table.oid, column.number));
                if is_redo
                    && row.change.before == row.change.after
                    && table.columns.iter().filter(is_damaged).any(|own| is_absolute(&own))
                {
                    add(
                        DoubtKind::ValueConfirmed,
                        None,
                        "had damaged rows written later without a change, which may have meant the bad values",
                    );
                }
                for column in row.changed() {
                    let Some(value @ Some(_)) = row.written(column.number) else { continue };
                    let holds_it = |damaged: &ColumnDef| row.value(row.image(), damaged.number) == Some(value);
                    if is_damaged(&column) {
                        let is_stamp = ascii(value).is_some_and(|text| is_reading_of_clock(text, txn.time));
                        let id = ObjectId::column(table.oid, column.number);
                        let is_plain_copy = self.replacements.carries.iter().any(|carry| carry.takes(id));
                        if is_redo && is_absolute(&column) && !is_stamp && !is_plain_copy {
                            add(
                                DoubtKind::CellChanged,
                                Some(column),
                                "was written later where it was damaged, and the new values may rest on the bad ones",
                            );
                        }
                    } else if self.is_new(catalog, table.oid, column)
                        && table.columns.iter().filter(is_damaged).any(holds_it)
                    {
                        add(DoubtKind::Copied, Some(column), "was later filled with damaged values");
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Another table with all of the row's columns, into which the transaction inserts by itself and not through a trigger.
    fn archive<'a>(&self, catalog: &'a Catalog, txn: &Transaction, row: &SentRow) -> Option<&'a TableDef> {
        let filled = txn
            .counts
            .iter()
            .filter(|(_, counts)| counts.inserts > 0)
            .map(|(table, _)| catalog.root_at(*table, row.id));
        let mut others = filled
            .filter(|table| self.root(catalog, *table, row.id) != row.top.oid)
            .filter_map(|table| catalog.def_at(table, row.id));
        let is_like = |other: &TableDef| {
            row.top.columns.iter().all(|column| column.generated || other.column_named(&column.name).is_some())
        };
        let is_audit = |other: &TableDef| {
            self.triggers
                .of(catalog, row.change.layout.table, row.id)
                .iter()
                .any(|own| own.1.writes(other).next().is_some())
        };
        others.find(|other| is_like(other) && !is_audit(other)).map(|other| &**other)
    }

    /// The damaged tables as the selection found them, each with a table of this transaction that has its name or is it.
    fn namesakes<'a>(&self, catalog: &'a Catalog, txn: &'a Transaction) -> Vec<(&'a TableDef, &'a TableDef)> {
        let altered = txn.schema_changes().flat_map(|change| change.touched()).collect::<BTreeSet<_>>();
        let altered = altered.into_iter().filter_map(|table| catalog.def_at(table, txn.events.end - 1));
        let pairs = altered.flat_map(|now| {
            self.tables.keys().filter_map(move |table| Some((&**catalog.def_at(*table, self.start)?, &**now)))
        });
        pairs
            .filter(|(then, now)| {
                self.replacements.copies.first_original(now.oid).is_none_or(|original| original.oid != then.oid)
            })
            .filter(|(then, now)| then.oid == now.oid || (&then.schema, &then.name) == (&now.schema, &now.name))
            .collect()
    }

    pub(super) fn may_replace(&self, catalog: &Catalog, txn: &Transaction) -> bool {
        self.namesakes(catalog, txn)
            .into_iter()
            .any(|(then, now)| then.oid != now.oid || replaced(then, now).next().is_some())
    }

    /// A damaged table or column whose name the transaction gives to a copy.
    pub fn find_replacements(
        &self,
        catalog: &Catalog,
        txn: &Transaction,
        classes: &EventClasses,
        found: &mut Findings,
    ) {
        if self.followed.is_none() || classes.involve(txn) || txn.mark().is_some() {
            return;
        }
        for (then, now) in self.namesakes(catalog, txn) {
            let damage = &self.tables[&then.oid];
            let lacks_rows = damage.has_deletes || damage.is_emptied;
            // What the selection itself dropped or renamed is a matter of the schema.
            if catalog.versions_from(then.oid, self.start).iter().any(|version| classes.selected.has(version.since)) {
                continue;
            } else if then.oid != now.oid
                && self.filled.contains(&now.oid)
                && (lacks_rows || damage.has_inserts || damage.rows > 0)
            {
                let problem = "was later replaced by a copy, which holds the damage";
                found.add(&Doubt::new(DoubtKind::Copied, format!("table {}", now.qualified()), problem), txn.xid, None);
            }
            for column in replaced(then, now).filter(|_| then.oid == now.oid && damage.was_updated_later) {
                if lacks_rows || damage.columns.contains(&column.number) {
                    let object = format!("column {}.{}", now.qualified(), shown(&column.name));
                    found.add(
                        &Doubt::new(
                            DoubtKind::Copied,
                            object,
                            "was later replaced by a twin that was filled after the damage",
                        ),
                        txn.xid,
                        None,
                    );
                }
            }
        }
    }

    /// Some damaged rows go in the ordinary course of things. It is a sign if nothing else is left to repair, or if one
    /// transaction took just those.
    pub fn find_purges(&self, catalog: &Catalog, classes: &EventClasses, found: &mut Findings) {
        let is_spent =
            |damage: &Damage| damage.may_be_gone() && !damage.has_inserts && !damage.has_deletes && !damage.is_emptied;
        let has_commands = catalog.objects.commands.range(self.start..).any(|(at, _)| classes.selected.has(*at));
        let is_all = self.tables.values().all(is_spent) && !has_commands;
        for (table, damage) in
            self.tables.iter().filter(|(_, damage)| damage.may_be_gone() && classes.already_undone == 0)
        {
            let is_sweep = damage.purged > 1 && matches!(damage.purges[..], [(_, deletes)] if deletes == damage.purged);
            let problem = "has since lost every row that was damaged, perhaps because of the damage";
            let doubt = Doubt::new(DoubtKind::Purged, format!("table {}", catalog.name(*table)), problem);
            damage.purges.iter().filter(|_| is_all || is_sweep).for_each(|(xid, _)| found.add(&doubt, *xid, None));
        }
    }
}

/// The columns whose names belong to others now.
fn replaced<'a>(then: &'a TableDef, now: &'a TableDef) -> impl Iterator<Item = &'a ColumnDef> {
    then.columns.iter().filter(|old| now.column_named(&old.name).is_some_and(|new| then.column(new.number).is_none()))
}
