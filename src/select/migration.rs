//! Finds the transactions of a migration through the row that its tool wrote in a version table.
//!
//! The journal knows the backend only of a transaction that ran DDL. So a migration of many transactions is grouped
//! by backend, and refused if some other transaction of that time might belong to it.

use std::collections::BTreeSet;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};

use crate::error::{Code, Error, Result};
use crate::journal::{Event, View, Window};
use crate::model::{Catalog, Counts, Oid, RowChange, TableDef, Transaction, Xid, text, time, words};

/// Each version table with the columns that name a migration, the one that tells them apart first.
const VERSION_TABLES: [(&str, &[&str]); 8] = [
    ("flyway_schema_history", &["script", "version", "description"]),
    ("databasechangelog", &["id", "filename"]),
    // Rails and golang-migrate.
    ("schema_migrations", &["version"]),
    ("django_migrations", &["name", "app"]),
    ("alembic_version", &["version_num"]),
    ("_prisma_migrations", &["migration_name"]),
    ("_sqlx_migrations", &["version", "description"]),
    ("__diesel_schema_migrations", &["version"]),
];

/// How long after its last command a tool may take to write the version row.
const RECORDING: TimeDelta = TimeDelta::seconds(60);
/// How many transactions on each side of a migration show what the application usually does.
const SAMPLE: usize = 2000;

pub struct Migration {
    pub xids: BTreeSet<Xid>,
    pub warnings: Vec<String>,
}

/// A transaction that wrote a version table, with the names of each migration that it recorded.
struct Record {
    txn: Arc<Transaction>,
    names: Vec<Vec<String>>,
}

fn naming_columns(table: &TableDef) -> Option<&'static [&'static str]> {
    let (_, columns) = VERSION_TABLES.iter().find(|(name, _)| table.name.eq_ignore_ascii_case(name))?;
    columns.iter().all(|column| table.column_named(column).is_some()).then_some(columns)
}

pub fn version_tables(catalog: &Catalog) -> BTreeSet<Oid> {
    catalog
        .all()
        .flatten()
        .filter(|version| naming_columns(&version.def).is_some())
        .map(|version| version.def.oid)
        .collect()
}

/// The full name first, then the shorter ones that an operator may type.
fn names(catalog: &Catalog, row: &RowChange) -> Option<Vec<String>> {
    let columns = naming_columns(&catalog.versions(row.layout.table).last()?.def)?;
    let value =
        |name: &&str| text(&row.after.as_ref()?[row.layout.columns.iter().position(|column| column.name == *name)?]);
    let values: Vec<String> = columns.iter().filter_map(value).collect();
    Some(match (columns, &values[..]) {
        (["name", "app"], [name, app]) => {
            let number = name.split('_').next().unwrap_or_default();
            vec![format!("{app}.{name}"), name.clone(), format!("{app}.{number}"), number.to_owned()]
        }
        (["id", "filename"], [id, file]) => vec![format!("{file}::{id}"), id.clone(), file.clone()],
        (["migration_name"], [name]) => {
            [name.as_str()].into_iter().chain(name.splitn(2, '_')).map(str::to_owned).collect()
        }
        _ => values,
    })
    .filter(|names| !names.is_empty())
}

fn records(view: &View, tables: &BTreeSet<Oid>) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for entry in view.entries(Window { tables: Some(tables.clone()), ..Window::default() })? {
        let entry = entry?;
        if !entry.txn.tables().any(|table| tables.contains(&table)) {
            continue;
        }
        let mut record = Record { txn: entry.txn.clone(), names: Vec::new() };
        for event in entry.events().take_while(|_| entry.txn.mark().is_none()) {
            if let (_, Event::Row(row)) = event? {
                record.names.extend(tables.contains(&row.layout.table).then(|| names(view.catalog(), &row)).flatten());
            }
        }
        record.names.dedup();
        records.push(record);
    }
    Ok(records)
}

pub fn find(view: &View, typed: &str) -> Result<Migration> {
    let tables = version_tables(view.catalog());
    let records = records(view, &tables)?;
    let known = || records.iter().flat_map(|record| &record.names);
    let matching: BTreeSet<&String> = match known().any(|names| names.iter().any(|name| name == typed)) {
        false if typed == "last" => known().next_back().map(|names| &names[0]).into_iter().collect(),
        _ => known().filter(|names| names.iter().any(|name| name == typed)).map(|names| &names[0]).collect(),
    };
    let name = match matching.first() {
        Some(name) if matching.len() == 1 => *name,
        Some(_) => {
            return Err(Error::usage(Code::AmbiguousMigration, format!("several migrations are called {typed}"))
                .detail(words::list(matching))
                .hint("name one of these"));
        }
        None => {
            let detail = match known().next() {
                Some(_) => {
                    format!("the journal has, newest first: {}", words::list(known().rev().map(|names| &names[0])))
                }
                None if tables.is_empty() => {
                    format!("no protected table is called {}", words::list(VERSION_TABLES.map(|(name, _)| name)))
                }
                None => "no migration has been recorded since protection began".into(),
            };
            let hint = words::suggest(
                typed,
                known().flatten().map(String::as_str),
                "find its transactions with `walback log --op ddl`, and select them with --xid",
            );
            return Err(Error::usage(Code::UnknownMigration, format!("there is no migration {typed} in the journal"))
                .detail(detail)
                .hint(hint));
        }
    };
    // Some tools write the row before the work and again after it.
    let is_it = |record: &Record| record.names.iter().any(|names| names[0] == *name);
    let last = records.iter().rposition(is_it).expect("it matched");
    let first = records[..last].iter().rposition(|record| !is_it(record)).map_or(0, |before| before + 1);
    let own: Vec<_> = records[first..=last].iter().map(|record| record.txn.clone()).collect();
    let after = first.checked_sub(1).map_or(0, |previous| records[previous].txn.events.end);
    let mut migration = group(view, name, &own, after, &tables)?;
    let others: BTreeSet<_> = records[first..=last]
        .iter()
        .flat_map(|record| &record.names)
        .map(|names| &names[0])
        .filter(|other| *other != name)
        .collect();
    migration.warnings.extend(
        (!others.is_empty())
            .then(|| format!("{name} ran in one transaction with {}, which is undone too", words::list(others))),
    );
    Ok(migration)
}

/// The process that ran the transaction's commands, unless all they did was to set up the tool's own tables.
fn backend<'a>(catalog: &Catalog, txn: &'a Transaction, tables: &BTreeSet<Oid>) -> Option<&'a str> {
    let is_tools = |table: Oid| {
        tables.contains(&table)
            || catalog.name(table).ends_with(".databasechangeloglock")
            || catalog.name(table).ends_with(".ar_internal_metadata")
    };
    let mut work =
        txn.schema_changes().filter(|change| change.touched().next().is_none() || !change.touched().all(is_tools));
    if txn.mark().is_some() { None } else { work.next()?.backend.as_deref() }
}

fn started(backend: &str) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp_micros((backend.split_once(' ')?.1.parse::<f64>().ok()? * 1e6) as i64)
}

/// What a transaction does, roughly enough that the application's own ones repeat.
fn habit(txn: &Transaction) -> Vec<(Oid, [u32; 3])> {
    let size = |counts: &Counts| counts.by_op().map(|(_, n)| n.checked_ilog10().map_or(0, |digits| digits + 1));
    txn.counts.iter().map(|(table, counts)| (*table, size(counts))).collect()
}

fn group(view: &View, name: &str, own: &[Arc<Transaction>], after: u64, tables: &BTreeSet<Oid>) -> Result<Migration> {
    let catalog = view.catalog();
    let last = &own[own.len() - 1];
    let worked = own
        .iter()
        .any(|txn| backend(catalog, txn, tables).is_some() || txn.tables().any(|table| !tables.contains(&table)));
    let is_bracketed = own.len() > 1 && !worked;
    let from = if is_bracketed { own[0].events.end } else { after };
    let is_own = |txn: &Transaction| own.iter().any(|own| own.xid == txn.xid);
    let mut commands = Vec::new();
    for xid in
        catalog.objects.commands.range(from..last.events.end).map(|(_, command)| command.xid).collect::<BTreeSet<_>>()
    {
        commands.extend(view.find(xid)?.map(|entry| entry.txn).filter(|txn| backend(catalog, txn, tables).is_some()));
    }
    commands.sort_by_key(|txn| txn.lsn);
    let runner = match worked {
        true => own.iter().find_map(|txn| backend(catalog, txn, tables)),
        false => commands
            .last()
            .filter(|txn| is_bracketed || last.time - txn.time <= RECORDING)
            .and_then(|txn| backend(catalog, txn, tables)),
    };
    let grouped: Vec<_> =
        commands.iter().filter(|txn| !is_own(txn) && backend(catalog, txn, tables) == runner).collect();
    let xids: BTreeSet<Xid> = own.iter().chain(grouped.iter().copied()).map(|txn| txn.xid).collect();
    let horizon = view.horizon();
    let may_reach_back = !worked || catalog.objects.commands.range(from..horizon.event.max(from)).next().is_some();
    if may_reach_back && from < horizon.event && runner.and_then(started).is_some_and(|start| start < horizon.time) {
        let hint = format!(
            "to undo the part that is left, select with --xid {}",
            xids.iter().map(Xid::to_string).collect::<Vec<_>>().join(",")
        );
        return Err(horizon.refusal(&format!("migration {name} may have begun before the journal does")).hint(hint));
    } else if worked && grouped.is_empty() {
        return Ok(Migration { xids, warnings: Vec::new() });
    }

    let since = if is_bracketed { own[0].time } else { runner.and_then(started).unwrap_or(last.time - RECORDING) };
    let mut during = Vec::new();
    let mut usual = BTreeSet::new();
    let mut outside = 0;
    for entry in view.entries(Window { events: 0..last.events.start, ..Window::default() })?.rev() {
        let txn = entry?.txn;
        if txn.events.start >= from && txn.time >= since {
            let is_work = backend(catalog, &txn, tables).is_some()
                || txn.tables().any(|table| !catalog.name(table).ends_with(".databasechangeloglock"));
            during.extend((is_work && !xids.contains(&txn.xid) && txn.mark().is_none()).then_some(txn));
        } else if outside < SAMPLE {
            outside += 1;
            usual.insert(habit(&txn));
        } else {
            break;
        }
    }
    for entry in view.entries(Window::from_event(last.events.end))?.take(SAMPLE) {
        usual.insert(habit(&entry?.txn));
    }
    let others = during.len() as u64;
    during.retain(|txn| {
        runner.is_none() && others <= 8 || backend(catalog, txn, tables).is_some() || !usual.contains(&habit(txn))
    });
    let listed = xids.iter().map(Xid::to_string).collect::<Vec<_>>().join(",");
    if runner.is_none() || !during.is_empty() {
        let describe = |txn: &Arc<Transaction>| {
            let commands = txn.schema_changes().flat_map(|change| &change.command).map(|command| command.describe());
            let what =
                words::list(commands.chain(txn.tables().map(|table| format!("rows of {}", catalog.name(table)))));
            format!("{} at {} ({what})", txn.xid, time::format(txn.time))
        };
        let candidates = if during.is_empty() {
            "there is none that stands out".into()
        } else {
            words::list(during.iter().rev().map(describe))
        };
        return Err(Error::refused(
            Code::MigrationUnclear,
            format!("the journal cannot tell which transactions make up migration {name}"),
        )
        .detail(format!("it surely has {listed}; candidates for the rest: {candidates}"))
        .hint(format!(
            "look at them with `walback show XID`, and select with --xid {listed} and those that belong to it"
        )));
    }
    let mut warning = format!(
        "migration {name} took several transactions; {listed} were grouped by the backend that ran its commands"
    );
    if others > 0 {
        warning += &format!(
            ", and {} from the same time, which changed only rows and look like the application's, stay",
            words::count(others, "other")
        );
    }
    Ok(Migration { xids, warnings: vec![warning] })
}
