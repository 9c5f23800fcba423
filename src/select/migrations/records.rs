//! Reads the journaled writes to version tables as a list of migrations.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::{DateTime, Utc};

use super::tools::{Recording, Tool, VersionTable, version_tables};
use crate::error::Result;
use crate::journal::{Event, View, Window};
use crate::model::{ChangeSet, EventId, Image, Oid, RowChange, Transaction};

/// One migration as one version table has it, going up or down.
pub struct Migration {
    /// The full name first, then the shorter ones that an operator may type.
    pub names: Vec<String>,
    pub tool: &'static Tool,
    pub table: Oid,
    /// The tool took a migration back.
    pub is_down: bool,
    /// The transactions that wrote its row, and the first such write.
    pub records: Vec<Arc<Transaction>>,
    pub event: EventId,
    /// The end of the transaction that wrote a version table before these.
    pub after: EventId,
    /// What the tool calls the run that applied it.
    pub run: Option<String>,
    /// Its transaction has commands after its row, which are those of the next migration.
    pub begins_next: bool,
    /// It ran in the transaction of the one before.
    pub shares_transaction: bool,
    pub is_undone: bool,
    /// The version that its row had before, for a tool that keeps only the latest.
    pub replaces: Option<String>,
}

impl Migration {
    pub fn name(&self) -> &String {
        &self.names[0]
    }

    pub fn last_record(&self) -> &Arc<Transaction> {
        self.records.last().expect("it has a record")
    }

    pub fn time(&self) -> DateTime<Utc> {
        self.records[0].time
    }
}

struct Reader<'a> {
    view: &'a View,
    undone: ChangeSet,
    migrations: Vec<Migration>,
    /// For each table, the migration that a further write of the same name belongs to.
    open: BTreeMap<Oid, usize>,
    /// For each table that keeps only the latest version, those that led to it.
    passed: BTreeMap<Oid, Vec<String>>,
    after: EventId,
}

impl Reader<'_> {
    fn take(&mut self, txn: &Arc<Transaction>, id: EventId, row: &RowChange) {
        let catalog = self.view.catalog();
        let table = row.layout.table;
        let Some(kind) = catalog.versions(table).iter().rev().find_map(|own| VersionTable::of(self.view, &own.def))
        else {
            return;
        };
        let value = |image: &Option<Image>, name: &str| {
            let at = row.layout.columns.iter().position(|column| column.name == name)?;
            catalog.encoding.text(&image.as_ref()?[at])
        };
        let [old, new] = [&row.before, &row.after].map(|image| kind.names(|name| value(image, name)));
        let is_same = !new.is_empty() && old.first() == new.first();
        let is_run_again = kind.tool.order.is_some_and(|order| value(&row.before, order) != value(&row.after, order));
        let open = self.open.get(&table).map(|at| &mut self.migrations[*at]);
        match open {
            Some(open) if open.names.get(usize::from(open.is_down)) == new.first() && !(is_same && is_run_again) => {
                open.records.extend((open.last_record().xid != txn.xid).then(|| txn.clone()));
                return;
            }
            // It has merged two branches.
            Some(open) if new.is_empty() && !open.is_down && open.last_record().xid == txn.xid => return,
            // A tag or a checksum of an older migration.
            _ if is_same && !is_run_again || old.is_empty() && new.is_empty() => return,
            _ => {}
        }
        let is_undone = self.undone.has(id);
        let replaces = if new.is_empty() || is_same { None } else { old.first().cloned() };
        let mut is_down = new.is_empty();
        let mut names = if is_down { vec![format!("down from {}", old[0])] } else { new };
        if !is_down && !is_undone && (kind.tool.keeps_latest || replaces.is_some()) {
            let passed = self.passed.entry(table).or_default();
            passed.extend(replaces.clone().filter(|old| !passed.contains(old)));
            let earlier = passed.iter().position(|own| *own == names[0]);
            passed.truncate(earlier.unwrap_or(passed.len()));
            passed.push(names[0].clone());
            if earlier.is_some() {
                is_down = true;
                names = vec![format!("down to {}", names[0]), names[0].clone()];
            }
        }
        let has_later_commands = catalog.objects.commands.range(id..txn.events.end).next().is_some();
        self.migrations.iter_mut().rev().take_while(|own| own.last_record().xid == txn.xid).for_each(|own| {
            own.begins_next = false;
        });
        match row.after {
            Some(_) => self.open.insert(table, self.migrations.len()),
            None => self.open.remove(&table),
        };
        let shares_transaction = self.migrations.last().is_some_and(|last| last.last_record().xid == txn.xid);
        self.migrations.push(Migration {
            shares_transaction,
            names,
            tool: kind.tool,
            table,
            is_down,
            records: vec![txn.clone()],
            event: id,
            after: self.after,
            run: kind.tool.run.and_then(|run| value(&row.after, run)),
            begins_next: kind.tool.recording == Recording::Shared && has_later_commands,
            is_undone,
            replaces,
        });
    }
}

/// Oldest first.
pub fn migrations(view: &View) -> Result<Vec<Migration>> {
    let tables: BTreeSet<Oid> = version_tables(view);
    let (migrations, open, passed, after) = Default::default();
    let mut reader = Reader { view, undone: view.history().undone(), migrations, open, passed, after };
    for entry in view.entries(Window { tables: Some(tables.clone()), ..Window::default() })? {
        let entry = entry?;
        let txn = &entry.txn;
        if !txn.tables().any(|table| tables.contains(&table)) {
            continue;
        } else if txn.mark().is_some() {
            reader.open.clear();
        }
        for event in entry.events().take_while(|_| txn.mark().is_none()) {
            if let (id, Event::Row(row)) = event?
                && tables.contains(&row.layout.table)
            {
                reader.take(txn, id, &row);
            }
        }
        reader.after = txn.events.end;
    }
    Ok(reader.migrations)
}
