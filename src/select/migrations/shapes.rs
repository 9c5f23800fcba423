//! What a transaction does, roughly enough that the application's own ones repeat.

use std::collections::BTreeSet;

use crate::model::{Catalog, EventId, Oid, Op, Transaction, words};

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Writes {
    /// The top table.
    table: Oid,
    /// Each operation with the number of digits in its count of rows.
    sizes: Vec<(Op, u32)>,
    /// Those that its updates changed.
    columns: BTreeSet<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape(Vec<Writes>);

impl Shape {
    pub fn of(catalog: &Catalog, txn: &Transaction) -> Self {
        let roots: BTreeSet<Oid> = txn.tables().map(|table| catalog.root(table)).collect();
        let writes = |root: Oid| {
            let is_own = |table: Oid| catalog.root(table) == root;
            let all = txn.counts_in(is_own);
            let mut columns = BTreeSet::new();
            for (table, _) in txn.counts.iter().filter(|(table, _)| is_own(*table)) {
                columns.extend(txn.changed_in(*table).iter().map(|own| catalog.column_name(*table, own.column)));
            }
            let counted = all.by_op().into_iter().filter_map(|(op, rows)| Some((op, rows.checked_ilog10()? + 1)));
            let truncates = txn.truncated().any(is_own);
            Writes { table: root, sizes: counted.chain(truncates.then_some((Op::Truncate, 0))).collect(), columns }
        };
        Self(roots.into_iter().map(writes).collect())
    }

    pub fn tables(&self) -> impl Iterator<Item = Oid> {
        self.0.iter().map(|writes| writes.table)
    }

    /// Whether it only fills tables and columns that were not there at an event.
    pub fn fills_what_is_newer_than(&self, catalog: &Catalog, event: EventId) -> bool {
        self.0.iter().all(|writes| {
            let Some(then) = catalog.versions_from(writes.table, event).first() else { return true };
            let is_new = |name: &String| {
                then.def.columns.iter().all(|old| catalog.column_name(writes.table, old.number) != *name)
            };
            matches!(writes.sizes[..], [(Op::Update, _)])
                && !writes.columns.is_empty()
                && writes.columns.iter().all(is_new)
        })
    }

    /// Such as `update 10 to 99 rows of public.account (email)`.
    pub fn describe(&self, catalog: &Catalog) -> String {
        let each = self.0.iter().flat_map(|writes| {
            writes.sizes.iter().map(move |(op, digits)| {
                let table = catalog.name(writes.table);
                let rows = || format!("{} to {} rows of {table}", 10_u64.pow(digits - 1), 10_u64.pow(*digits) - 1);
                match op {
                    Op::Truncate => format!("truncate {table}"),
                    Op::Update if !writes.columns.is_empty() => {
                        format!("update {} ({})", rows(), words::list(&writes.columns))
                    }
                    op => format!("{} {}", op.name(), rows()),
                }
            })
        });
        each.collect::<Vec<_>>().join(" and ")
    }
}
