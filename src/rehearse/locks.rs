//! The locks that a migration took on the tables that were there before it.
//!
//! An event trigger reports those of DDL exactly. LOCK TABLE, VACUUM FULL and row changes fire none, so `pg_locks` is
//! sampled too, and the journal adds what was too brief for that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::documents::Lock;
use crate::error::Result;
use crate::model::{Oid, Transaction, words};
use crate::postgres::Session;

const SAMPLE_EVERY: Duration = Duration::from_millis(10);

/// From the strongest to the weakest: the name in `pg_locks`, and ours.
const MODES: [(&str, &str); 5] = [
    ("AccessExclusiveLock", "ACCESS EXCLUSIVE"),
    ("ExclusiveLock", "EXCLUSIVE"),
    ("ShareRowExclusiveLock", "SHARE ROW EXCLUSIVE"),
    ("ShareLock", "SHARE"),
    ("RowExclusiveLock", "ROW"),
];
const ROW: usize = 4;

pub struct Locks {
    names: BTreeMap<Oid, String>,
    /// By table and place in `MODES`.
    longest: BTreeMap<(Oid, usize), Option<Duration>>,
    rows: BTreeMap<Oid, u64>,
    rewritten: BTreeSet<Oid>,
}

impl Locks {
    pub fn install(session: &Session) -> Result<Self> {
        session.run(include_str!("../../sql/rehearsal_locks.sql"))?;
        let sql = "select oid, oid::regclass::text from pg_class where relkind in ('r', 'p', 'v', 'm', 'f')
                   and oid >= 16384 and relpersistence <> 't' and relnamespace <> 'walback'::regnamespace";
        let names = session.query(sql, &[])?.iter().map(|row| (row.get(0), row.get(1))).collect();
        Ok(Self { names, longest: BTreeMap::new(), rows: BTreeMap::new(), rewritten: BTreeSet::new() })
    }

    fn saw(&mut self, table: Oid, mode: &str, held: Option<Duration>) {
        if let Some(mode) = MODES.iter().position(|(name, _)| *name == mode)
            && self.names.contains_key(&table)
        {
            let longest = self.longest.entry((table, mode)).or_default();
            *longest = held.max(*longest);
        }
    }

    pub fn during<T>(&mut self, session: &Session, work: impl FnOnce() -> T) -> Result<T> {
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let sampling = scope.spawn(|| self.sample(session, &done));
            let result = work();
            done.store(true, Relaxed);
            sampling.join().expect("sampling does not panic").map(|()| result)
        })
    }

    fn sample(&mut self, session: &Session, done: &AtomicBool) -> Result<()> {
        let sql = "select virtualtransaction, relation, mode from pg_locks join pg_stat_activity using (pid)
                   where granted and locktype = 'relation' and datname = current_database() and backend_type = 'client backend'";
        let mut held: BTreeMap<(String, Oid, String), Instant> = BTreeMap::new();
        while !done.load(Relaxed) {
            let earlier = std::mem::take(&mut held);
            let now = Instant::now();
            for row in session.query(sql, &[])? {
                let lock = (row.get(0), row.get(1), row.get::<_, String>(2));
                let since = earlier.get(&lock).copied();
                self.saw(lock.1, &lock.2, since.map(|since| now - since));
                held.insert(lock, since.unwrap_or(now));
            }
            std::thread::sleep(SAMPLE_EVERY);
        }
        Ok(())
    }

    pub fn read(&mut self, transaction: &Transaction) {
        for mut words in transaction.labels().filter_map(|label| Some(label.strip_prefix("walback.locks,")?.split(',')))
        {
            let began = words.next().and_then(|micros| chrono::DateTime::from_timestamp_micros(micros.parse().ok()?));
            let held = began.and_then(|began| (transaction.time - began).to_std().ok());
            for (table, mode) in words.filter_map(|lock| lock.split_once(' ')) {
                self.saw(table.parse().unwrap_or_default(), mode, held);
            }
        }
        transaction.truncated().for_each(|table| self.saw(table, MODES[0].0, None));
        self.rewritten.extend(transaction.schema_changes().flat_map(|change| &change.rewritten));
        for (table, counts) in &transaction.counts {
            self.saw(*table, MODES[ROW].0, None);
            let most = self.rows.entry(*table).or_default();
            *most = (counts.updates + counts.deletes).max(*most);
        }
    }

    /// The longest first. A lock that a stronger one of its table outlasts is left out.
    pub fn finish(self) -> Vec<Lock> {
        let mut locks = Vec::new();
        for (&(table, mode), &held) in &self.longest {
            let rows = self.rows.get(&table).copied().unwrap_or_default();
            let mut stronger = self.longest.range((table, 0)..(table, mode));
            if mode == ROW && rows == 0 || stronger.any(|(_, longer)| *longer >= held) {
                continue;
            }
            let blocks = match mode {
                0 => "reads and writes".into(),
                ROW => format!("writes to {}", words::count(rows, "row")),
                _ => "writes".into(),
            };
            locks.push(Lock {
                table: self.names[&table].clone(),
                mode: MODES[mode].1,
                blocks,
                milliseconds: held.map(|held| held.as_millis() as u64),
                rewritten: mode == 0 && self.rewritten.contains(&table),
            });
        }
        locks.sort_by_key(|lock| std::cmp::Reverse(lock.milliseconds));
        locks
    }
}
