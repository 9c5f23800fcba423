//! Finds the transactions of a migration through the row that its tool wrote in a version table.
//!
//! The journal knows the backend only of a transaction that ran DDL. So a migration of many transactions is grouped
//! by backend, and refused if some other transaction of that time might belong to it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};

use crate::error::{Code, Error, Result};
use crate::journal::{Event, View, Window};
use crate::model::{Catalog, Counts, EventId, Oid, RowChange, TableDef, Transaction, Xid, time, words};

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

/// These write the row after the work, and may update it again. Two writes by another tool have the work between them.
const RECORDING_AFTERWARDS: [&str; 2] = ["databasechangelog", "_sqlx_migrations"];
/// It commits the start of a revision with the row of the one before, when that revision leaves its transaction.
const COMMITTING_MIDWAY: &str = "alembic_version";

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
    tables: BTreeSet<Oid>,
    /// It has commands after its last version row, which are those of the next migration.
    begins_next: bool,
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
    let value = |name: &&str| {
        catalog.encoding.text(&row.after.as_ref()?[row.layout.columns.iter().position(|column| column.name == *name)?])
    };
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
        let mut record = Record {
            txn: entry.txn.clone(),
            names: Vec::new(),
            tables: entry.txn.tables().filter(|table| tables.contains(table)).collect(),
            begins_next: false,
        };
        for event in entry.events().take_while(|_| entry.txn.mark().is_none()) {
            if let (id, Event::Row(row)) = event?
                && tables.contains(&row.layout.table)
            {
                record.names.extend(names(view.catalog(), &row));
                let mut later_commands = view.catalog().objects.commands.range(id..entry.txn.events.end);
                record.begins_next = row.layout.name == COMMITTING_MIDWAY && later_commands.next().is_some();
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
    // Each tenant's schema may have a version table of its own.
    let is_it = |record: &Record| record.names.iter().any(|names| names[0] == *name);
    let recording: BTreeSet<Oid> =
        records.iter().filter(|record| is_it(record)).flat_map(|record| &record.tables).copied().collect();
    let mut migration = Migration { xids: BTreeSet::new(), warnings: Vec::new() };
    for table in &recording {
        let Some(last) = records.iter().rposition(|record| is_it(record) && record.tables.contains(table)) else {
            continue;
        };
        // Some tools write the row before the work and again after it.
        let is_other = |record: &Record| !is_it(record) || !record.tables.contains(table);
        let first = records[..last].iter().rposition(is_other).map_or(0, |before| before + 1);
        let previous = first.checked_sub(1).map(|previous| &records[previous]);
        let own: Vec<_> = records[first..=last].iter().map(|record| record.txn.clone()).collect();
        let mut part = group(view, name, &own, previous.map_or(0, |record| record.txn.events.end), &tables)?;
        let is_last_of_query = records[last].tables.len() == 1;
        if let Some(shared) =
            previous.into_iter().chain([&records[last]]).find(|record| record.begins_next && is_last_of_query)
        {
            let why =
                format!("transaction {} holds one revision's row and the start of the next revision", shared.txn.xid);
            return Err(unclear(name, &part.xids, &why));
        } else if let Some(stamp) = stamp_after(view, &records[last].txn, &tables)? {
            return Err(unclear(
                name,
                &part.xids,
                &format!("a candidate for the rest: {}", describe(view.catalog(), &stamp)),
            ));
        }
        let others: BTreeSet<_> = records[first..=last]
            .iter()
            .flat_map(|record| &record.names)
            .map(|names| &names[0])
            .filter(|other| *other != name)
            .collect();
        part.warnings.extend(
            (!others.is_empty())
                .then(|| format!("{name} ran in one transaction with {}, which is undone too", words::list(others))),
        );
        migration.xids.extend(part.xids);
        migration.warnings.extend(part.warnings);
    }
    let places = words::list(recording.iter().map(|table| view.catalog().name(*table)));
    migration.warnings.extend(
        (recording.len() > 1).then(|| format!("{name} is recorded in {places}, and is undone for all of them")),
    );
    Ok(migration)
}

fn unclear(name: &str, sure: &BTreeSet<Xid>, why: &str) -> Error {
    let listed = sure.iter().map(Xid::to_string).collect::<Vec<_>>().join(",");
    Error::refused(
        Code::MigrationUnclear,
        format!("the journal cannot tell which transactions make up migration {name}"),
    )
    .detail(format!("it surely has {listed}; {why}"))
    .hint(format!("look at them with `walback show XID`, and select with --xid {listed} and those that belong to it"))
}

fn describe(catalog: &Catalog, txn: &Transaction) -> String {
    let commands = txn.schema_changes().flat_map(|change| &change.command).map(|command| command.describe());
    let what = words::list(commands.chain(txn.tables().map(|table| format!("rows of {}", catalog.name(table)))));
    format!("{} at {} ({what})", txn.xid, time::format(txn.time))
}

/// An application that migrates itself may go on to note its version in a table of its own.
fn stamp_after(view: &View, record: &Transaction, tables: &BTreeSet<Oid>) -> Result<Option<Arc<Transaction>>> {
    for entry in view.entries(Window::from_event(record.events.end))?.take(SAMPLE) {
        let txn = entry?.txn;
        if txn.time - record.time > RECORDING || txn.tables().any(|table| tables.contains(&table)) {
            break;
        } else if let [(table, Counts { inserts: 0, updates: 1, deletes: 0 })] = txn.counts[..]
            && view
                .catalog()
                .def_at(table, txn.events.start)
                .is_some_and(|def| def.name.split('_').any(|word| word == "version"))
        {
            return Ok(Some(txn));
        }
    }
    Ok(None)
}

/// The version tables, and what the tools keep beside them.
pub fn is_bookkeeping(table: &TableDef) -> bool {
    naming_columns(table).is_some() || ["databasechangeloglock", "ar_internal_metadata"].contains(&table.name.as_str())
}

fn is_tools(catalog: &Catalog, table: Oid) -> bool {
    catalog.versions(table).iter().any(|version| is_bookkeeping(&version.def))
}

/// What `--migration` would take for all that were recorded among these events, with the tool's care of its own tables.
/// `None` if none was recorded.
pub fn recorded_within(view: &View, events: Range<EventId>) -> Result<Option<BTreeSet<Xid>>> {
    let catalog = view.catalog();
    let mut records = records(view, &version_tables(catalog))?;
    records.retain(|record| events.contains(&record.txn.events.start));
    let names: BTreeSet<&String> = records.iter().flat_map(|record| &record.names).map(|names| &names[0]).collect();
    let mut xids = BTreeSet::new();
    for name in &names {
        xids.extend(find(view, name)?.xids);
    }
    for entry in view.entries(Window { events, ..Window::default() })? {
        let txn = entry?.txn;
        let tables: Vec<Oid> = txn.tables().chain(txn.schema_changes().flat_map(|change| change.touched())).collect();
        xids.extend((!tables.is_empty() && tables.iter().all(|table| is_tools(catalog, *table))).then_some(txn.xid));
    }
    Ok((!names.is_empty()).then_some(xids))
}

/// The process that ran the transaction's commands, unless all they did was to set up the tool's own tables.
fn backend<'a>(catalog: &Catalog, txn: &'a Transaction) -> Option<&'a str> {
    let is_tools = |table: Oid| is_tools(catalog, table);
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
    let worked =
        own.iter().any(|txn| backend(catalog, txn).is_some() || txn.tables().any(|table| !tables.contains(&table)));
    let records_afterwards =
        |table: Oid| catalog.now(table).is_some_and(|def| RECORDING_AFTERWARDS.contains(&def.name.as_str()));
    let is_bracketed = own.len() > 1 && !worked && !own[0].tables().any(records_afterwards);
    let last = if worked || is_bracketed { last } else { &own[0] };
    let from = if is_bracketed { own[0].events.end } else { after };
    let is_own = |txn: &Transaction| own.iter().any(|own| own.xid == txn.xid);
    let mut commands = Vec::new();
    for xid in
        catalog.objects.commands.range(from..last.events.end).map(|(_, command)| command.xid).collect::<BTreeSet<_>>()
    {
        commands.extend(view.find(xid)?.map(|entry| entry.txn).filter(|txn| backend(catalog, txn).is_some()));
    }
    commands.sort_by_key(|txn| txn.lsn);
    let runner = match worked {
        true => own.iter().find_map(|txn| backend(catalog, txn)),
        false => commands
            .last()
            .filter(|txn| is_bracketed || last.time - txn.time <= RECORDING)
            .and_then(|txn| backend(catalog, txn)),
    };
    let grouped: Vec<_> = commands.iter().filter(|txn| !is_own(txn) && backend(catalog, txn) == runner).collect();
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
        // Nothing tells which session wrote the row, so the last command may be a stranger's and an earlier one the tool's.
        let may_be_tools = !worked && last.time - txn.time <= RECORDING;
        if txn.events.start >= from && (txn.time >= since || may_be_tools && backend(catalog, &txn).is_some()) {
            let is_work = backend(catalog, &txn).is_some()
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
        runner.is_none() && others <= 8 || backend(catalog, txn).is_some() || !usual.contains(&habit(txn))
    });
    let listed = xids.iter().map(Xid::to_string).collect::<Vec<_>>().join(",");
    if runner.is_none() || !during.is_empty() {
        let candidates = if during.is_empty() {
            "there is none that stands out".into()
        } else {
            words::list(during.iter().rev().map(|txn| describe(catalog, txn)))
        };
        return Err(unclear(name, &xids, &format!("candidates for the rest: {candidates}")));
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
