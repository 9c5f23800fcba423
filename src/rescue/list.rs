//! Finds the transactions in the WAL that look like damage.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use serde::Serialize;

use super::backup::Target;
use super::commits::Commits;
use super::past::{Backups, Past};
use super::setting::{Setting, table_patterns};
use super::wal::{Committed, Scan};
use crate::error::Result;
use crate::model::name::{Pattern, qualified, shown};
use crate::model::{Counts, FIRST_USER_OID, Lsn, Oid, Xid};
use crate::postgres::Session;

/// Of each kind, so many are kept until their tables have names.
const KEPT: usize = 2000;
/// What is gone from the source gets its name from a server that stops before it goes.
const MOST_SERVERS: usize = 4;

#[derive(Serialize)]
pub struct TableCounts {
    pub table: String,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Serialize)]
pub struct Candidate {
    pub xid: Xid,
    pub lsn: Lsn,
    pub time: DateTime<Utc>,
    pub tables: Vec<TableCounts>,
    /// Such as `DROP TABLE public.orders`.
    pub ddl: Vec<String>,
    /// The rescue that previews taking it back.
    pub command: String,
}

#[derive(Serialize)]
pub struct Candidates {
    /// The likeliest first.
    pub items: Vec<Candidate>,
    /// How many committed from the backup's end on.
    pub transactions: u64,
    pub backup_time: DateTime<Utc>,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
struct Relation {
    schema: String,
    name: String,
    file: Oid,
    is_table: bool,
}

#[derive(Default)]
struct Names {
    relations: BTreeMap<Oid, Relation>,
    /// Every file that a relation is known to have had.
    files: BTreeMap<Oid, Oid>,
    columns: BTreeMap<(Oid, i16), String>,
}

impl Names {
    /// The names that it has stay. Of the columns it takes those of `tables`.
    fn add(&mut self, session: &Session, tables: &[Oid]) -> Result<()> {
        let relations = "select c.oid, nspname::text, relname::text, coalesce(pg_relation_filenode(c.oid), 0), c.oid >= 16384 and relkind in ('r', 'p')
                         from pg_class c join pg_namespace n on n.oid = relnamespace where relpersistence <> 't'";
        for row in session.query(relations, &[])? {
            let relation = Relation { schema: row.get(1), name: row.get(2), file: row.get(3), is_table: row.get(4) };
            self.files.insert(relation.file, row.get(0));
            self.relations.entry(row.get(0)).or_insert(relation);
        }
        let columns =
            "select attrelid, attnum, attname::text from pg_attribute where attrelid = any($1) and not attisdropped";
        self.columns
            .extend(session.query(columns, &[&tables])?.iter().map(|row| ((row.get(0), row.get(1)), row.get(2))));
        Ok(())
    }
}

/// Inserts are seldom the damage.
fn weight(counts: &Counts) -> u64 {
    10 * (counts.updates + counts.deletes) + counts.inserts
}

struct Finder<'a> {
    names: Names,
    live: BTreeSet<Oid>,
    /// The source's dropped columns, by the transactions that dropped them.
    dropped_columns: BTreeMap<u32, Vec<(Oid, i16)>>,
    patterns: &'a [Pattern],
}

impl Finder<'_> {
    fn columns_dropped_by(&self, txn: &Committed) -> impl Iterator<Item = &(Oid, i16)> {
        let xids: Vec<u32> = txn.subtransactions.iter().copied().chain([txn.xid.0 as u32]).collect();
        xids.into_iter().filter_map(|xid| self.dropped_columns.get(&xid)).flatten()
    }

    fn may_destroy(&self, txn: &Committed) -> bool {
        txn.work.dropped.iter().any(|file| !txn.work.created.contains(file))
            || self.columns_dropped_by(txn).next().is_some()
    }

    fn is_users(&self, file: Oid) -> bool {
        self.names.files.get(&file).map_or(file >= FIRST_USER_OID, |own| self.names.relations[own].is_table)
    }

    fn rows(&self, txn: &Committed) -> u64 {
        txn.work.rows.iter().filter(|(file, _)| self.is_users(**file)).map(|(_, counts)| weight(counts)).sum()
    }

    /// With whether it destroys data.
    fn commands(&self, txn: &Committed) -> Vec<(bool, Oid, String)> {
        let catalog =
            self.names.relations.get(&1259).and_then(|own| txn.work.rows.get(&own.file).or(txn.work.rows.get(&1259)));
        let Counts { inserts, deletes, .. } = catalog.copied().unwrap_or_default();
        let command = |(oid, table): (&Oid, &Relation)| {
            let name = qualified(&table.schema, &table.name);
            let column =
                |own: &(Oid, i16)| self.names.columns.get(own).map_or(format!("number {}", own.1), |name| shown(name));
            let columns: Vec<_> = self.columns_dropped_by(txn).filter(|(own, _)| own == oid).map(column).collect();
            let files = |among: &BTreeSet<Oid>| among.iter().any(|file| self.names.files.get(file) == Some(oid));
            let (destroys, text) = match () {
                () if !columns.is_empty() => (true, format!("ALTER TABLE {name} DROP COLUMN {}", columns.join(", "))),
                () if !self.live.contains(oid) && deletes > inserts && files(&txn.work.dropped) => {
                    (true, format!("DROP TABLE {name}"))
                }
                () if inserts + deletes == 0 && !txn.work.dropped.is_empty() => (true, format!("TRUNCATE {name}")),
                () if files(&txn.work.created) && txn.work.dropped.is_empty() => {
                    (false, format!("CREATE TABLE {name}"))
                }
                () if files(&txn.work.dropped) => (false, format!("rewrite of {name}")),
                () => (false, format!("schema change of {name}")),
            };
            (destroys, *oid, text)
        };
        let locked = txn.work.locked.iter().filter_map(|oid| self.names.relations.get_key_value(oid));
        let mut commands: Vec<_> = locked.filter(|(_, own)| own.is_table).map(command).collect();
        if commands.is_empty() && deletes > inserts && self.may_destroy(txn) {
            let is_unnamed = txn.work.dropped.iter().any(|file| !self.names.files.contains_key(file));
            commands.push((
                is_unnamed,
                0,
                if is_unnamed { "DROP of a table or an index" } else { "DROP of an index or a sequence" }.into(),
            ));
        }
        commands.sort_by_key(|(destroys, ..)| !destroys);
        commands
    }

    /// With its rank. `None` if it has nothing to show.
    fn candidate(&self, txn: &Committed) -> Option<((bool, u64), Candidate)> {
        let commands = self.commands(txn);
        let written = txn.work.rows.iter().filter(|(file, _)| self.is_users(**file));
        let mut written: Vec<_> = written.map(|(file, counts)| (self.names.files.get(file), file, *counts)).collect();
        written.sort_by_key(|(.., counts)| Reverse(weight(counts)));
        let tables = written.iter().filter_map(|own| own.0).chain(commands.iter().map(|own| &own.1));
        let is_asked =
            |own: &Relation| self.patterns.iter().any(|pattern| pattern.matches_in_any_case(&own.schema, &own.name));
        let is_asked = self.patterns.is_empty() || tables.filter_map(|oid| self.names.relations.get(oid)).any(is_asked);
        let named = |(oid, file, counts): (Option<&Oid>, &Oid, Counts)| {
            let known = oid.map(|oid| &self.names.relations[oid]);
            TableCounts { table: known.map_or(format!("file {file}"), |own| qualified(&own.schema, &own.name)), counts }
        };
        // A schema change counts for as much as a hundred changed rows.
        let rank = (commands.iter().any(|own| own.0), self.rows(txn) + 1000 * u64::from(!commands.is_empty()));
        let candidate = Candidate {
            xid: txn.xid,
            lsn: txn.lsn,
            time: txn.time,
            tables: written.into_iter().map(named).collect(),
            ddl: commands.into_iter().map(|(.., text)| text).collect(),
            command: String::new(),
        };
        (is_asked && rank.1 > 0).then_some((rank, candidate))
    }

    fn name_the_lost(&mut self, past: &Past, scan: &Scan, kept: &[Committed]) -> Result<()> {
        let mut lost: Vec<Lsn> = kept.iter().filter(|txn| self.may_destroy(txn)).map(|txn| txn.lsn).collect();
        lost.sort_unstable();
        // The earliest knows all that the backup had.
        lost.drain(1.min(lost.len())..lost.len().saturating_sub(MOST_SERVERS - 1).max(1.min(lost.len())));
        if lost.is_empty() {
            return Ok(());
        }
        let is_catalog =
            |own: &Relation| ["pg_catalog", "pg_toast", "information_schema"].contains(&own.schema.as_str());
        let left_out = self.names.relations.values().filter(|own| !is_catalog(own)).map(|own| own.file).collect();
        let targets = lost.into_iter().map(|lsn| Target { lsn, is_inclusive: false }).collect();
        let tables: Vec<Oid> = self.dropped_columns.values().flatten().map(|(table, _)| *table).collect();
        let mut servers = past.recover(scan, targets, left_out)?;
        servers.iter_mut().rev().try_for_each(|server| self.names.add(&past.connect(server)?, &tables))
    }
}

/// `tables` are those of `--table`.
pub fn find(
    setting: &Setting,
    backups: &Backups,
    (commits, tables): (Commits, &[String]),
    limit: usize,
) -> Result<Candidates> {
    let patterns = table_patterns(tables)?;
    backups.with(setting, &commits, |past| {
        let mut finder = Finder {
            names: Names::default(),
            live: BTreeSet::new(),
            dropped_columns: BTreeMap::new(),
            patterns: &patterns,
        };
        finder.names.add(&setting.live, &[])?;
        finder.live = finder.names.relations.keys().copied().collect();
        let dropped = "select xmin::text::int8, attrelid, attnum from pg_attribute where attisdropped";
        for row in setting.live.query(dropped, &[])? {
            finder.dropped_columns.entry(row.get::<_, i64>(0) as u32).or_default().push((row.get(1), row.get(2)));
        }
        let (mut scan, mut commits, mut transactions) = (past.scan()?, commits.clone(), 0);
        scan.reader.keeps_files = false;
        let last = commits.to_lsn.map_or(past.end, |to| to.min(past.end));
        let mut kept: BTreeMap<(bool, u64, Lsn), Committed> = BTreeMap::new();
        while !commits.is_over(scan.last_commit)
            && let Some(txn) = scan.next(last)?
        {
            if commits.takes(&txn) && scan.backup_end.is_some_and(|end| txn.lsn > end) && !txn.work.rows.is_empty() {
                transactions += 1;
                let is_unknown =
                    txn.work.rows.keys().any(|file| finder.is_users(*file) && !finder.names.files.contains_key(file));
                let rank = finder
                    .candidate(&txn)
                    .map(|(rank, _)| rank.1)
                    .or((is_unknown || finder.may_destroy(&txn)).then_some(0));
                kept.extend(rank.map(|rank| ((finder.may_destroy(&txn), rank.max(finder.rows(&txn)), txn.lsn), txn)));
                if kept.len() > KEPT {
                    kept.pop_first();
                }
            }
        }
        let shortfall = if commits.is_over(scan.last_commit) { None } else { past.shortfall(&scan, last)? };
        let kept: Vec<Committed> = kept.into_values().collect();
        past.fetch_wal(kept.iter().filter(|txn| finder.may_destroy(txn)).map(|txn| txn.end).max())?;
        finder.name_the_lost(past, &scan, &kept)?;
        let mut items: Vec<_> = kept.iter().filter_map(|txn| finder.candidate(txn)).collect();
        items.sort_by_key(|(rank, own)| Reverse((*rank, own.lsn)));
        let unarchived = |_| {
            format!(
                "the WAL from LSN {} on is not archived yet; select pg_switch_wal() sends it",
                scan.reader.position()
            )
        };
        Ok(Candidates {
            items: items.into_iter().take(limit).map(|(_, own)| own).collect(),
            transactions,
            backup_time: scan.start_time,
            warnings: shortfall.map(unarchived).into_iter().collect(),
        })
    })
}
