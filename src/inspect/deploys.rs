//! The migrations in the journal, by the deploys that applied them.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::reader::Reader;
use crate::error::Result;
use crate::jobs::{LISTED_XIDS, Page};
use crate::model::name::shown;
use crate::model::{Catalog, Counts, Note, Oid, Retyping, Transaction, Xid, words};
use crate::select::{Deploys, Migration, Work, is_bookkeeping};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct MigrationSummary {
    /// As `--migration` and `--back-to` take it.
    pub name: String,
    pub version_table: String,
    pub time: DateTime<Utc>,
    /// The transactions that surely belong to it, up to 100.
    pub xids: Vec<Xid>,
    /// How many more may; `include_unclear` takes them in.
    pub unclear: u64,
    /// What the sure ones dropped, emptied, converted, deleted or overwrote, in words.
    pub destroyed: Vec<String>,
    pub undone: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Deploy {
    /// As `--deploy` takes it.
    pub id: String,
    pub tool: String,
    /// When its first migration was recorded.
    pub time: DateTime<Utc>,
    /// All of its migrations are.
    pub undone: bool,
    /// Oldest first.
    pub migrations: Vec<MigrationSummary>,
}

/// The tables and columns whose values a transaction's commands did away with.
fn lost_by_commands(catalog: &Catalog, txn: &Transaction) -> Vec<String> {
    let mut lost = Vec::new();
    for (id, note) in &txn.notes {
        let change = match note {
            Note::Schema(change) if change.command.is_some() => change,
            Note::Truncate(table) => {
                lost.push(format!("all rows of {}", catalog.name(*table)));
                continue;
            }
            _ => continue,
        };
        for table in change.touched().collect::<std::collections::BTreeSet<_>>() {
            let Some([old, new]) = catalog.versions(table).array_windows().find(|[_, new]| new.since == *id) else {
                continue;
            };
            let name = old.def.qualified();
            if new.dropped {
                lost.push(format!("table {name}"));
            }
            for column in old.def.columns.iter().filter(|column| !column.generated && !new.dropped) {
                let name = format!("{name}.{}", shown(&column.name));
                match (new.def.column(column.number), new.rewrite_of(column.number)) {
                    (None, _) if old.def.root == table => lost.push(format!("column {name}")),
                    (Some(_), Some(how)) if *how != Retyping::None => lost.push(format!("the old values of {name}")),
                    _ => {}
                }
            }
        }
    }
    lost
}

impl Reader<'_> {
    /// Newest first.
    pub fn deploys(&self, cursor: Option<&str>, limit: usize) -> Result<Page<Deploy>> {
        let deploys = Deploys::read(&self.view)?;
        let all = deploys.all.iter().rev().map(|deploy| (deploys.id(deploy).to_string(), deploy)).collect();
        let page = Page::of_named(all, |(id, _)| id, cursor, limit)?;
        let mut items = Vec::new();
        for (id, places) in page.items {
            self.check_cancelled()?;
            let first = deploys.migration(places.start);
            let summary = |at: usize| self.migration(deploys.migration(at), &deploys.work(at)?);
            let migrations = places.clone().map(summary).collect::<Result<Vec<_>>>()?;
            let undone = migrations.iter().all(|migration| migration.undone);
            items.push(Deploy { id, tool: first.tool.name.into(), time: first.time(), undone, migrations });
        }
        Ok(Page { items, next_cursor: page.next_cursor })
    }

    fn migration(&self, migration: &Migration, work: &Work) -> Result<MigrationSummary> {
        let catalog = self.view.catalog();
        let mut destroyed = Vec::new();
        let mut rows: BTreeMap<Oid, Counts> = BTreeMap::new();
        // What several migrations did in one transaction is listed with the first.
        for xid in work.xids.iter().take_while(|_| !migration.shares_transaction) {
            let Some(txn) = self.view.find(*xid)?.map(|entry| entry.txn) else { continue };
            destroyed.extend(lost_by_commands(catalog, &txn));
            for (table, counts) in &txn.counts {
                let then = catalog
                    .versions_from(*table, migration.after.max(1) - 1)
                    .first()
                    .or(catalog.versions(*table).first());
                let Some(then) = then.filter(|then| !is_bookkeeping(&self.view, &then.def)) else { continue };
                let changed = txn.changed_in(*table).iter().filter(|own| then.def.column(own.column).is_some());
                let own = rows.entry(catalog.root(*table)).or_default();
                own.deletes += counts.deletes;
                own.updates += changed.map(|own| own.rows).max().unwrap_or(0);
            }
        }
        let version_table = catalog.name(migration.table);
        destroyed.retain(|what| *what != format!("all rows of {version_table}"));
        for (table, counts) in rows {
            let table = catalog.name(table);
            destroyed
                .extend((counts.deletes > 0).then(|| format!("{} of {table}", words::count(counts.deletes, "row"))));
            destroyed.extend(
                (counts.updates > 0).then(|| format!("values in {} of {table}", words::count(counts.updates, "row"))),
            );
        }
        Ok(MigrationSummary {
            name: migration.name().clone(),
            version_table,
            time: migration.time(),
            xids: work.xids.iter().copied().take(LISTED_XIDS).collect(),
            unclear: work.unclear.values().map(|xids| xids.len() as u64).sum(),
            destroyed,
            undone: migration.is_undone,
        })
    }
}
