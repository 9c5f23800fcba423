//! Whole tables as they were at one moment, rebuilt from their copies and the journal.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, TimeDelta, Utc};

use super::sheet::{Sheet, json_row, portable_type};
use super::{Format, Request, Sink, check_reached, csv};
use crate::error::{Code, Error, Result};
use crate::inspect::reader::{Reader, describe_gap};
use crate::inspect::summary_filter::gap_start;
use crate::journal::{TableCopy, View, Window};
use crate::model::{EventId, Lsn, Oid, TableDef, Xid, time, words};
use crate::repair::unknown;
use crate::rows::{SchemaMapping, TableAsOf};
use crate::select::{Stop, resolve_tables, table_names};

pub struct Moment {
    /// Without the gaps that came later.
    view: View,
    /// The first event after it, and where the first later gap begins.
    until: EventId,
    unbroken: Lsn,
    /// Each table as it then was, with those that held its rows.
    tables: Vec<(Arc<TableDef>, Vec<Arc<TableDef>>)>,
}

fn stored(table: &TableDef) -> impl Iterator<Item = &crate::model::ColumnDef> {
    table.columns.iter().filter(|column| !column.generated)
}

impl Moment {
    /// Also says whether the journal is known to hold all that came before the moment.
    pub fn find(reader: &mut Reader, request: &Request, typed: &str) -> Result<(Self, bool)> {
        let stop = Stop::parse(typed, &time::zoned)?;
        let view = reader.view.clone();
        let (later, is_early, is_future) = match stop {
            Stop::Time(time) => {
                let times = time + TimeDelta::microseconds(1)..=DateTime::<Utc>::MAX_UTC;
                (Window { times, ..Window::default() }, time < view.start().1, time > Utc::now() + TimeDelta::days(1))
            }
            Stop::Lsn(lsn) => (
                Window { lsns: Lsn(lsn.0.saturating_add(1))..=Lsn(u64::MAX), ..Window::default() },
                lsn < view.start().0,
                false,
            ),
        };
        if let Stop::Lsn(lsn) = stop {
            check_reached(&view, lsn)?;
        }
        if is_future {
            return Err(
                Error::usage(Code::BadTime, format!("{typed} is in the future")).hint("name a past moment, or `now`")
            );
        } else if is_early {
            return Err(Error::refused(Code::BeforeProtection, format!("{typed} is before the journal begins"))
                .hint(format!("the earliest moment is {}", time::format(view.start().1))));
        }
        let next = view.entries(later)?.next().transpose()?.map(|entry| entry.txn);
        let until = next.as_ref().map_or(view.end(), |next| next.events.start);
        let mut unbroken = Lsn(u64::MAX);
        for gap in &view.history().gaps {
            let (is_later, is_over) = match stop {
                Stop::Time(time) => (
                    time <= gap_start(&view, gap)? || next.as_ref().is_some_and(|next| next.lsn < gap.from_lsn),
                    time >= gap.until,
                ),
                Stop::Lsn(lsn) => (lsn < gap.from_lsn, lsn >= gap.to_lsn),
            };
            if is_later {
                unbroken = unbroken.min(gap.from_lsn);
            } else if !is_over {
                return Err(Error::refused(Code::Gap, format!("{typed} falls into a gap"))
                    .detail(describe_gap(gap))
                    .hint(format!("name a moment up to {}", time::format(gap_start(&view, gap)?))));
            }
        }

        let (then, mut tables) = (view.catalog().before(until).present(), BTreeMap::<Oid, Vec<Arc<TableDef>>>::new());
        for typed in &table_names(view.catalog(), &request.select.table)? {
            let existed = |found: BTreeSet<Oid>| {
                found.into_iter().filter_map(|table| then.now(table).cloned()).collect::<Vec<_>>()
            };
            let mut found = resolve_tables(&then, typed).map(existed).unwrap_or_default();
            if found.is_empty() {
                found = existed(resolve_tables(view.catalog(), typed)?);
            }
            if found.is_empty() {
                return Err(Error::refused(Code::UnknownTable, format!("there was no table {typed} at that moment"))
                    .hint("`walback log --op ddl` shows when it was made and dropped"));
            }
            let is_pattern = typed.contains(['*', '?']);
            for table in found.iter().filter(|table| !(is_pattern && table.is_excluded())) {
                // As in SQL, a table that is named takes in its children.
                let parent = |table: &&Arc<TableDef>| {
                    found.iter().find(|other| table.parents.contains(&other.oid) && (other.partitioned || !is_pattern))
                };
                let top = std::iter::successors(Some(table), parent).last().map_or(table.oid, |top| top.oid);
                let leaves = tables.entry(top).or_default();
                leaves.extend(Some(table.clone()).filter(|table| !table.partitioned && !leaves.contains(table)));
            }
        }
        let tables: Vec<_> =
            tables.into_iter().filter_map(|(top, leaves)| Some((then.now(top)?.clone(), leaves))).collect();
        if tables.len() > 1 && !request.files {
            return Err(Error::usage(Code::BadExport, "a pipe takes only one past table")
                .detail(words::list(tables.iter().map(|(table, _)| table.qualified())))
                .hint("name one, or give --out a directory"));
        }
        let generated = tables.iter().flat_map(|(table, _)| {
            table.columns.iter().filter(|c| c.generated).map(|c| format!("{}.{}", table.qualified(), c.name))
        });
        reader.warn(
            Some(words::list(generated))
                .filter(|list| !list.is_empty())
                .map(|list| format!("generated columns are left out: {list}")),
        );
        let moment = Self { view: view.with_gaps_before(unbroken), until, unbroken, tables };
        let schema_mapping = SchemaMapping::plain(&moment.view, Some(reader.converter()));
        moment
            .tables
            .iter()
            .flat_map(|(_, leaves)| leaves)
            .try_for_each(|leaf| moment.past(&schema_mapping, leaf).map(drop))?;
        Ok((moment, reader.freshness.current || next.is_some() || matches!(stop, Stop::Lsn(_))))
    }

    fn past<'a>(&'a self, schema_mapping: &'a SchemaMapping, table: &TableDef) -> Result<TableAsOf<'a>> {
        // What a snapshot sees is not always a prefix of the journal, so every later transaction that it might see is tried.
        let is_earlier = |copy: &TableCopy| {
            let later = Window {
                tables: Some([table.oid].into()),
                xids: Xid(0)..=copy.snapshot.next(),
                ..Window::from_event(self.until)
            };
            let is_unseen =
                |entry: Result<crate::journal::Entry>| entry.is_ok_and(|entry| !copy.snapshot.sees(entry.txn.xid));
            copy.lsn < self.unbroken
                && copy.lsn <= self.view.position()
                && self.view.entries(later).is_ok_and(|mut entries| entries.all(is_unseen))
        };
        let needed: Vec<i16> = stored(table).map(|column| column.number).collect();
        TableAsOf::new(&self.view, schema_mapping, table.oid, (self.until, &is_earlier), &needed)?.map_err(|why| {
            Error::refused(
                Code::NoCopy,
                format!("the rows that {} had at that moment cannot be rebuilt", table.qualified()),
            )
            .detail(format!("as of then, {why}"))
            .hint("`walback status` says from when each table's rows can be rebuilt")
        })
    }

    pub fn write(&self, reader: &Reader, request: &Request, sink: &mut dyn Sink, scratch: &Path) -> Result<Vec<Sheet>> {
        let schema_mapping = SchemaMapping::plain(&self.view, Some(reader.converter()));
        let mut sheets = Vec::new();
        for (table, leaves) in &self.tables {
            let columns = stored(table).map(|column| (column.name.clone(), portable_type(column).to_owned())).collect();
            let mut sheet = Sheet::of_table(&table.schema, &table.name, "as_of", columns);
            sheet.begin(request, sink)?;
            if request.format() != Format::Sql {
                for leaf in leaves.iter() {
                    let places: Vec<_> =
                        stored(table).map(|column| stored(leaf).position(|own| own.name == column.name)).collect();
                    self.past(&schema_mapping, leaf)?.rows(scratch, reader.cancel, &mut |image| {
                        if image.iter().any(unknown::is_stand_in) {
                            return Err(Error::refused(
                                Code::NoCopy,
                                format!(
                                    "a value of {} cannot be carried through a change of its type",
                                    table.qualified()
                                ),
                            )
                            .hint("name a moment before that change, or after the table's next copy"));
                        }
                        let mut values = places.iter().map(|place| place.map_or(&None, |at| &image[at]));
                        let encoding = self.view.catalog().encoding;
                        match request.format() {
                            Format::Jsonl => json_row(
                                stored(table).map(|column| &column.name).zip(values),
                                encoding,
                                &mut sheet.buffer,
                            )?,
                            _ => values.try_for_each(|value| {
                                csv::field(
                                    value.as_ref().map(|text| encoding.to_utf8(text)).as_deref(),
                                    request.formulas(),
                                    &mut sheet.buffer,
                                )
                            })?,
                        }
                        sheet.end_line(request.format(), sink)
                    })?;
                }
            }
            sheet.flush(request.format(), sink)?;
            sheets.push(sheet);
        }
        Ok(sheets)
    }
}
