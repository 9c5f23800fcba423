//! Finds the transactions that did a migration's work.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};

use super::records::{Migration, migrations};
use super::shapes::Shape;
use super::tools::{Recording, bookkeeping};
use crate::error::Result;
use crate::journal::{View, Window};
use crate::model::{ChangeSet, Counts, EventId, ObjectKind, Oid, SchemaChange, Transaction, Xid, time, words};

/// How long a tool may take from one transaction to its next, as far as the journal can connect the two.
pub const PAUSE: TimeDelta = TimeDelta::seconds(60);
/// Transactions of one shape that have gone on for so long are the application's.
const LONGEST_BACKFILL: TimeDelta = TimeDelta::hours(12);
/// How many transactions on each side of a migration show what the application usually does.
const SAMPLE: usize = 20_000;

#[derive(Default)]
pub struct Work {
    /// The transactions that surely belong to it.
    pub xids: BTreeSet<Xid>,
    /// Those that may, by what they do in words.
    pub unclear: BTreeMap<String, BTreeSet<Xid>>,
    /// How many others of that time changed only rows, and look like the application's.
    pub usual: u64,
    /// When the first of the sure and the unclear ones committed.
    pub began: DateTime<Utc>,
    /// Some sure one did more than to write the tool's own tables.
    pub has_effect: bool,
    /// It may have begun in history that has been discarded.
    pub is_cut: bool,
}

/// What the commands around a migration's row say.
struct Commands {
    /// The backend that ran them.
    runner: Option<String>,
    xids: BTreeSet<Xid>,
    /// The rest of its work lies among these events.
    events: std::ops::Range<EventId>,
    /// It has nothing before this, where that is known.
    since: Option<DateTime<Utc>>,
    /// A transaction that wrote its row did some of the work.
    is_within: bool,
}

pub struct Migrations<'a> {
    pub view: &'a View,
    /// Oldest first.
    pub all: Vec<Migration>,
    commands: Vec<Commands>,
    bookkeeping: BTreeSet<Oid>,
    undone: ChangeSet,
}

pub fn started(backend: &str) -> Option<DateTime<Utc>> {
    DateTime::from_timestamp_micros((backend.split_once(' ')?.1.parse::<f64>().ok()? * 1e6) as i64)
}

impl<'a> Migrations<'a> {
    pub fn read(view: &'a View) -> Result<Self> {
        let (bookkeeping, undone) = (bookkeeping(view), view.history().undone());
        let mut own = Self { view, all: migrations(view)?, commands: Vec::new(), bookkeeping, undone };
        own.commands = own.all.iter().map(|migration| own.commands_of(migration)).collect::<Result<_>>()?;
        Ok(own)
    }

    pub fn runner(&self, at: usize) -> Option<&str> {
        self.commands[at].runner.as_deref()
    }

    /// Whether all that it touches are the tools' own tables.
    pub fn is_bookkeeping(&self, txn: &Transaction) -> bool {
        self.backend(txn).is_none() && txn.tables().all(|table| self.bookkeeping.contains(&table))
    }

    /// The process that ran the transaction's commands, unless all they did was to set up the tool's own tables.
    fn backend<'t>(&self, txn: &'t Transaction) -> Option<&'t str> {
        let catalog = self.view.catalog();
        let is_tools_schema = |name: &String| {
            name != "public"
                && self.bookkeeping.iter().any(|own| catalog.now(*own).is_some_and(|def| def.schema == *name))
        };
        let is_setup = |change: &&SchemaChange| match &change.objects[..] {
            [schema] if schema.kind == ObjectKind::Schema => {
                is_tools_schema(&schema.name)
                    && catalog.objects.at(schema.id, txn.events.start.saturating_sub(1)).is_none()
            }
            _ => change.touched().next().is_some() && change.touched().all(|table| self.bookkeeping.contains(&table)),
        };
        let mut work = txn.schema_changes().filter(|change| !is_setup(change));
        if txn.mark().is_some() { None } else { work.next()?.backend.as_deref() }
    }

    fn commands_among(&self, events: std::ops::Range<EventId>) -> Result<Vec<Arc<Transaction>>> {
        let commands = self.view.catalog().objects.commands.range(events);
        let mut found = Vec::new();
        for xid in commands.map(|(_, command)| command.xid).collect::<BTreeSet<_>>() {
            found.extend(self.view.find(xid)?.map(|entry| entry.txn).filter(|txn| self.backend(txn).is_some()));
        }
        found.sort_by_key(|txn| txn.lsn);
        Ok(found)
    }

    fn commands_of(&self, migration: &Migration) -> Result<Commands> {
        let own = &migration.records;
        let is_within = own.iter().any(|txn| !self.is_bookkeeping(txn));
        let is_bracketed = own.len() > 1 && !is_within && migration.tool.recording == Recording::Around;
        let last = if is_within || is_bracketed { migration.last_record() } else { &own[0] };
        let from = if is_bracketed { own[0].events.end } else { migration.after };
        let commands = self.commands_among(from..last.events.end)?;
        let runner = match is_within {
            true => own.iter().find_map(|txn| self.backend(txn)),
            false => {
                let latest = commands.last().filter(|txn| is_bracketed || last.time - txn.time <= PAUSE);
                latest.and_then(|txn| self.backend(txn))
            }
        };
        let grouped = commands.iter().filter(|txn| self.backend(txn) == runner);
        Ok(Commands {
            xids: own.iter().chain(grouped).map(|txn| txn.xid).collect(),
            events: from..last.events.start.max(from),
            since: if is_bracketed { Some(own[0].time) } else { runner.and_then(started) },
            runner: runner.map(str::to_owned),
            is_within,
        })
    }

    /// Whether it may be the application's: it is no undo, is not undone, and did not run during a migration.
    fn is_sample(&self, txn: &Transaction) -> bool {
        let next = self.all.partition_point(|migration| migration.last_record().events.end <= txn.events.start);
        let is_during = self.commands.get(next).is_some_and(|commands| {
            let previous = || self.all[next.checked_sub(1)?].last_record().time.checked_add_signed(PAUSE);
            let follows_at_once = previous().is_some_and(|limit| self.all[next].time() <= limit);
            let takes_several = !commands.is_within || commands.xids.len() > self.all[next].records.len();
            takes_several
                && commands.events.contains(&txn.events.start)
                && commands.since.map_or(follows_at_once, |since| txn.time >= since)
        });
        !is_during && txn.mark().is_none() && !self.undone.has(txn.events.start) && self.backend(txn).is_none()
    }

    /// Takes out the shapes that some of these transactions have.
    fn drop_usual<T>(&self, shapes: &mut BTreeMap<Shape, T>, window: Window, backwards: bool) -> Result<()> {
        let tables = Some(shapes.keys().flat_map(Shape::tables).collect::<BTreeSet<_>>());
        let catalog = self.view.catalog();
        let leaves = catalog.all().map(|versions| versions[0].def.oid);
        let tables = tables.map(|roots| leaves.filter(|table| roots.contains(&catalog.root(*table))).collect());
        let mut entries = self.view.entries(Window { tables, ..window })?;
        for _ in 0..SAMPLE {
            let next = if backwards { entries.next_back() } else { entries.next() };
            let Some(entry) = next.filter(|_| !shapes.is_empty()).transpose()? else { break };
            if self.is_sample(&entry.txn) {
                shapes.remove(&Shape::of(catalog, &entry.txn));
            }
        }
        Ok(())
    }

    fn describe(&self, txn: &Transaction) -> String {
        let commands = txn.schema_changes().flat_map(|change| &change.command).map(|command| command.describe());
        format!("{} at {}", words::list(commands), time::format(txn.time))
    }

    /// `run_since` is when the tool is known to have been running, and `first` the first event of its deploy.
    pub fn work(&self, at: usize, run_since: Option<DateTime<Utc>>, first: EventId) -> Result<Work> {
        let (migration, commands, catalog) = (&self.all[at], &self.commands[at], self.view.catalog());
        let horizon = self.view.horizon();
        let from = commands.events.start;
        let has_discarded_commands = catalog.objects.commands.range(from..horizon.event.max(from)).next().is_some();
        let is_older = commands.runner.as_deref().and_then(started).is_some_and(|start| start < horizon.time);
        let mut work = Work {
            xids: commands.xids.clone(),
            began: migration.time(),
            has_effect: commands.is_within || commands.runner.is_some(),
            is_cut: (!commands.is_within || has_discarded_commands) && from < horizon.event && is_older,
            ..Work::default()
        };
        if commands.is_within && commands.xids.len() == migration.records.len() {
            return Ok(work);
        }

        let since = commands.since.or(run_since);
        let end = migration.time();
        let mut groups: BTreeMap<Shape, Vec<(Xid, DateTime<Utc>)>> = BTreeMap::new();
        let mut rest = commands.events.end;
        for entry in self.view.entries(Window { events: commands.events.clone(), ..Window::default() })?.rev() {
            let txn = entry?.txn;
            let is_recent = !commands.is_within && end - txn.time <= PAUSE;
            let is_during = since.map_or(is_recent, |since| txn.time >= since);
            if !is_during && !is_recent {
                break;
            } else if is_during {
                rest = txn.events.start;
            }
            if work.xids.contains(&txn.xid) {
                work.began = work.began.min(txn.time);
            } else if txn.mark().is_some() || self.undone.has(txn.events.start) && !migration.is_undone {
                continue;
            } else if self.backend(&txn).is_some() {
                // Nothing tells which session wrote the row, so the last command may be a stranger's and this the tool's.
                work.unclear.entry(self.describe(&txn)).or_default().insert(txn.xid);
            } else if is_during && !self.is_bookkeeping(&txn) {
                groups.entry(Shape::of(catalog, &txn)).or_default().push((txn.xid, txn.time));
            }
        }
        let all = groups.clone();
        self.drop_usual(&mut groups, Window::from_event(commands.events.end), false)?;
        if since.is_none() {
            rest = self.follow_back(&mut groups, from..rest, &mut work)?;
        }
        self.drop_usual(&mut groups, Window { events: 0..rest, ..Window::default() }, true)?;
        // The new code writes what the migration made just as a backfill of single rows does.
        if groups.is_empty() {
            groups = all.clone();
            groups.retain(|shape, _| shape.fills_what_is_newer_than(catalog, first));
        }
        // A row with no work at all is more likely to have some that looks like the application's.
        if groups.is_empty() && !work.has_effect && migration.tool.recording != Recording::Within {
            groups = all.clone();
        }
        work.usual = all.iter().filter(|(shape, _)| !groups.contains_key(shape)).map(|(_, own)| own.len() as u64).sum();
        for (shape, transactions) in groups {
            work.began = transactions.iter().map(|(_, time)| *time).fold(work.began, Ord::min);
            work.unclear.entry(shape.describe(catalog)).or_default().extend(transactions.iter().map(|(xid, _)| *xid));
        }
        Ok(work)
    }

    /// Follows each shape back for as long as it comes without a pause, and takes in the commands that it leads to.
    /// Returns the event at which they all have begun.
    fn follow_back(
        &self,
        groups: &mut BTreeMap<Shape, Vec<(Xid, DateTime<Utc>)>>,
        events: std::ops::Range<EventId>,
        work: &mut Work,
    ) -> Result<EventId> {
        let earliest = |transactions: &Vec<(Xid, DateTime<Utc>)>| transactions.last().map(|(_, time)| *time);
        let mut first = events.end;
        let mut reach = groups.values().filter_map(earliest).min();
        for entry in self.view.entries(Window { events, ..Window::default() })?.rev() {
            let txn = entry?.txn;
            if reach.is_none_or(|reach| reach - txn.time > PAUSE) {
                break;
            } else if self.backend(&txn).is_some() {
                work.unclear.entry(self.describe(&txn)).or_default().insert(txn.xid);
                reach = Some(txn.time);
                continue;
            }
            let shape = Shape::of(self.view.catalog(), &txn);
            let Some(own) = groups.get_mut(&shape).filter(|_| txn.mark().is_none()) else { continue };
            if earliest(own).is_some_and(|time| time - txn.time > PAUSE) || work.began - txn.time > LONGEST_BACKFILL {
                groups.remove(&shape);
                reach = groups.values().filter_map(earliest).min();
            } else {
                own.push((txn.xid, txn.time));
                (first, reach) = (txn.events.start, Some(txn.time));
            }
        }
        Ok(first)
    }

    /// What may belong to a migration although it came after its row: an application that migrates itself may note
    /// its version in a table of its own, and the `runner` may have failed part of the way through one more.
    pub fn aftermath(&self, at: usize, runner: Option<&str>) -> Result<BTreeMap<String, BTreeSet<Xid>>> {
        let record = self.all[at].last_record();
        let catalog = self.view.catalog();
        let later = self.all[at..].iter().zip(&self.commands[at..]).find(|(next, _)| next.event >= record.events.end);
        let end = later.map_or(self.view.end(), |(next, _)| next.records[0].events.start);
        let events = record.events.end..end.max(record.events.end);
        let is_free = |txn: &Transaction| {
            later.is_none_or(|(_, next)| !next.xids.contains(&txn.xid)) && !self.undone.has(txn.events.start)
        };
        let mut found: BTreeMap<String, BTreeSet<Xid>> = BTreeMap::new();
        for entry in self.view.entries(Window { events: events.clone(), ..Window::default() })?.take(SAMPLE) {
            let txn = entry?.txn;
            let has_version = |table| {
                catalog
                    .def_at(table, txn.events.start)
                    .is_some_and(|def| def.name.split('_').any(|word| word == "version"))
            };
            if txn.time - record.time > PAUSE {
                break;
            } else if let [(table, Counts { inserts: 0, updates: 1, deletes: 0 })] = txn.counts[..]
                && has_version(table)
                && is_free(&txn)
                && txn.mark().is_none()
                && !self.is_bookkeeping(&txn)
            {
                found.entry(Shape::of(catalog, &txn).describe(catalog)).or_default().insert(txn.xid);
                break;
            }
        }
        if runner.is_some() {
            for txn in self.commands_among(events)?.iter().filter(|txn| self.backend(txn) == runner && is_free(txn)) {
                found
                    .entry(format!("{}, which no version row records", self.describe(txn)))
                    .or_default()
                    .insert(txn.xid);
            }
        }
        Ok(found)
    }
}
