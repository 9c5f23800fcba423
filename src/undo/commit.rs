//! Locks the rows of an evaluated undo, closes the race with the application, and writes.
//!
//! Once a row is locked and the journal has been synced after that, the fold knows every write that the row will
//! get before our commit. Rows that turn out to have changed are evaluated and staged again, until none has.
//!
//! We are the one who yields. Rows are taken with SKIP LOCKED, a wait is short and is never begun just as a waiting
//! application is about to check for a deadlock, and any failure gives all locks back before trying again.

use std::time::{Duration, Instant};

use roaring::RoaringBitmap;

use super::evaluate::UndoSession;
use super::watch::LockWatch;
use crate::apply::{Locking, Table, TableLock, TableMetadata, as_refusal, run_all};
use crate::error::{Code, Error, Kind, Result};
use crate::model::Oid;
use crate::model::sql::{Sql, sql};
use crate::repair::Policy;
use crate::spill::RowId;

/// How long to keep trying for locks before giving up.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// How long the application may be kept waiting for the last few rows, or for the journal.
const STRAGGLE: Duration = Duration::from_secs(2);
const JOURNAL_WAIT: Duration = Duration::from_secs(10);
/// How long one attempt waits for a row that a transaction holds, while it has no other.
const ROW_WAIT: Duration = Duration::from_secs(5);
/// Shorter than the margin of [`Undo::await_safe_moment`].
const SHORT_WAITS: &str = "set local lock_timeout = '150ms'";
/// For a row that was free a moment before.
const HARDLY_WAITS: &str = "set local lock_timeout = '20ms'";
/// Rounds of SKIP LOCKED before a row that is never free is waited for.
const POLLS: u32 = 3;
/// Attempts lost to busy rows before their tables are locked instead.
const ESCALATE_AFTER: u32 = 3;

/// Which of the schema's statements go with the rows.
#[derive(Clone, Copy, PartialEq)]
pub enum DdlScope {
    Whole,
    BeforeRows,
    RowsOnly,
}

/// What went wrong in earlier attempts.
#[derive(Default)]
struct FailedAttempts {
    /// A row that one transaction has held for long.
    held: Option<(Oid, RowId)>,
    crowded: u32,
    /// The last attempt got no further than its table locks, so the stage is as it was.
    unstarted: bool,
    /// The first one wrote rows before it checked them.
    wrote_early: bool,
}

fn contended(what: &str) -> Error {
    Error::new(Kind::Contended, Code::Locked, what)
}

impl UndoSession<'_> {
    /// Leaves the transaction open with everything written, or rolled back if a conflict has turned up.
    pub fn write(&mut self, part: DdlScope, mut on_phase: impl FnMut(&str)) -> Result<bool> {
        let started = Instant::now();
        let mut failed_attempts = FailedAttempts::default();
        for attempt in 0_u32.. {
            on_phase(if attempt == 0 { "locking rows" } else { "waiting for locks" });
            // Hardly anything has changed since the evaluation, and a second attempt is there for when it has.
            self.stage.skips_unique_check = attempt == 0;
            let attempted = self.attempt(part, &mut failed_attempts, &mut on_phase);
            self.stage.skips_unique_check = false;
            self.watch.take_if(|_| !matches!(attempted, Ok(true))).map(LockWatch::stop).transpose()?;
            let failure = match attempted {
                Ok(true) => return Ok(true),
                Ok(false) => return self.session.run("rollback").map(|()| false),
                // A key that was taken between our check and our insert: the next check will name it.
                Err(error)
                    if error.kind == Kind::Contended
                        || attempt < 3 && (error.is_state("23505") || error.is_state("23P01")) =>
                {
                    error
                }
                // A row that was written early may have changed since its check, and the policy may have an answer.
                Err(error)
                    if attempt == 0
                        && failed_attempts.wrote_early
                        && (error.is_state("22") || error.is_state("23")) =>
                {
                    error
                }
                Err(error) => return Err(as_refusal(error)),
            };
            self.session.run("rollback")?;
            if !failed_attempts.unstarted {
                self.restage_all();
            }
            if started.elapsed() > PATIENCE && attempt >= 2 * ESCALATE_AFTER {
                return Err(self.give_up(&failed_attempts, &failure));
            }
            self.session.pause(Duration::from_millis(rand::random_range(10..=20) << attempt.min(6)))?;
        }
        unreachable!("the loop ends by returning")
    }

    /// For after a rollback, or for a new batch.
    pub fn restage_all(&mut self) {
        self.locked_tables = None;
        self.stage.roll_back();
        self.fold.dirty = self.batch.clone().unwrap_or_else(|| self.fold.all_rows());
    }

    fn give_up(&mut self, failed_attempts: &FailedAttempts, failure: &Error) -> Error {
        let awaited = if failed_attempts.unstarted { self.locks.first() } else { None };
        let blocked = awaited.and_then(|(table, lock)| {
            Some(format!("{} is held by {}", lock.table, crate::capture::blockers(&self.session, Some(*table)).ok()?))
        });
        let holder = blocked.or_else(|| {
            failed_attempts.held.and_then(|(table, id)| {
                self.restage().ok()?;
                let table = &self.stage.tables[&table];
                Some(format!("a row of {} is held by {}", table.shape.name, table.holder(&self.session, id).ok()??))
            })
        });
        Error::failed(Code::Locked, format!("the undo could not get its locks in {} s", PATIENCE.as_secs()))
            .detail(holder.unwrap_or_else(|| failure.summary()))
            .hint("end the transaction that holds them and execute the plan again, or work in smaller pieces with --batch-rows")
    }

    fn attempt(
        &mut self,
        part: DdlScope,
        failed_attempts: &mut FailedAttempts,
        on_phase: &mut impl FnMut(&str),
    ) -> Result<bool> {
        // All that can be done without a lock is done first.
        self.locked_tables = None;
        failed_attempts.unstarted = false;
        self.session.run("begin isolation level repeatable read")?;
        self.catch_up()?;
        self.staging(Self::restage)?;
        for table in self.stage.tables.values_mut() {
            table.unlocate(&self.session)?;
        }
        self.session.commit()?;
        if let Some((table, id)) =
            failed_attempts.held.filter(|(table, id)| self.stage.tables[table].unlocated.contains(*id))
        {
            self.await_row(table, id)?;
        }
        failed_attempts.held = None;

        let limit = self.spec.request.lock_limit()?;
        self.watch = Some(LockWatch::start(self.undos.source.applier(), &self.session, limit)?);
        self.session.run(sql!("begin; {SHORT_WAITS}", SHORT_WAITS))?;
        self.lock_tables().inspect_err(|_| failed_attempts.unstarted = true)?;
        self.write_early(failed_attempts)?;
        let parent_lock = if failed_attempts.crowded == 0 { " for key share nowait" } else { " for key share" };
        loop {
            if !self.lock_rows(failed_attempts)? {
                return Ok(false);
            }
            let examined = self.examine(parent_lock);
            failed_attempts.crowded += u32::from(examined.is_err());
            if !examined? {
                break;
            }
        }
        if self.is_blocked() || self.spec.request.max_rows.is_some_and(|most| self.stage.rows().len() > most) {
            return Ok(false);
        }
        self.require_unaltered()?;
        let unheld: Vec<_> =
            self.stage.order(&self.session)?.into_iter().filter(|(table, _)| !self.is_locked(*table)).collect();
        if !unheld.is_empty() {
            self.locks.extend(unheld);
            return Err(contended("a table must be locked first"));
        }
        on_phase("writing");
        let script = &self.schema_plan.script;
        // Their names may be about to change. Moving a sequence on does no harm if the rest then fails.
        if self.will_commit && part == DdlScope::Whole && !script.is_empty() {
            self.stage.advance_sequences(&self.session)?;
            self.stage.undo_setbacks(&self.session)?;
        }
        if part != DdlScope::RowsOnly && !script.before.is_empty() {
            run_all(&self.session, self.stage.opening_sql(script))?;
        }
        self.stage.write(&self.session, part != DdlScope::RowsOnly && !script.before.is_empty())?;
        if part == DdlScope::Whole && !script.after.is_empty() {
            run_all(&self.session, script.after.iter().map(|statement| &statement.sql))?;
        }
        if part == DdlScope::Whole {
            self.prove(None)?;
        }
        if self.is_last_batch && part != DdlScope::BeforeRows {
            run_all(&self.session, self.refresh_sql())?;
        }
        Ok(true)
    }

    fn require_unaltered(&self) -> Result<()> {
        for table in self.stage.active() {
            if TableMetadata::of(&self.session, &table.shape)? != table.metadata {
                return Err(Error::stale(&format!("{} was altered", table.shape.name)));
            }
        }
        Ok(())
    }

    /// Locking a row costs about half as much as writing it, so the rows that nobody has touched are locked by writing them.
    fn write_early(&mut self, failed_attempts: &mut FailedAttempts) -> Result<()> {
        let is_clear =
            self.stage.skips_unique_check && self.stage.open.is_empty() && self.schema_plan.script.is_empty();
        let is_allowed = self.spec.request.max_rows.is_none_or(|most| self.stage.rows().len() <= most)
            && self.undos.source.allows_early_writes();
        if !is_clear || !is_allowed || self.stage.active().any(|table| !table.metadata.triggers.is_empty()) {
            return Ok(());
        }
        let due = |table: &&mut Table| !table.updates.is_empty() && table.is_direct();
        if !self.stage.tables.values_mut().any(|table| due(&table)) {
            return Ok(());
        }
        self.require_unaltered()?;
        self.session.run(HARDLY_WAITS)?;
        failed_attempts.wrote_early = true;
        let horizon = Some(self.snapshot.horizon());
        self.stage.tables.values_mut().filter(due).try_for_each(|table| table.write_early(&self.session, horizon))?;
        self.session.run(SHORT_WAITS)
    }

    /// Even this wait holds a lock on the table, for which the row's holder may come to wait. So it is made of short ones.
    fn await_row(&self, table: Oid, id: RowId) -> Result<()> {
        let started = Instant::now();
        loop {
            self.await_safe_moment()?;
            match self.stage.tables[&table].await_row(&self.session, id, SHORT_WAITS) {
                Err(error) if error.kind == Kind::Contended && started.elapsed() < ROW_WAIT => {}
                done => return done,
            }
        }
    }

    fn is_locked(&self, table: Oid) -> bool {
        self.locked_tables.as_ref().is_some_and(|locked| locked.contains(&table))
    }

    /// `None` for a view: LOCK would take the tables under it too.
    pub fn lock_sql(&self, table: Oid, lock: &TableLock) -> Option<Sql> {
        let def = self.view.catalog().now(table)?;
        let mode = if lock.mode == "ACCESS EXCLUSIVE" { "access exclusive" } else { "exclusive" };
        Some(sql!("lock table {} in {mode} mode", def.relation(), mode))
    }

    fn lock_tables(&mut self) -> Result<()> {
        let mut locked = std::collections::BTreeSet::new();
        for at in 0..self.locks.len() {
            let (oid, lock) = &self.locks[at];
            let Some(sql) = self.lock_sql(*oid, lock) else { continue };
            let got = self.await_safe_moment().and_then(|()| self.session.run(&sql));
            locked.insert(*oid);
            if got.is_err() {
                // The application takes this one before those that we hold, so from now on we do too.
                self.locks[..=at].rotate_right(1);
                return got;
            }
        }
        for table in self.stage.active().filter(|table| table.shape.live) {
            self.session.run(sql!("lock table {} in row exclusive mode", table.metadata.relation))?;
        }
        self.locked_tables = Some(locked);
        Ok(())
    }

    /// A waiting backend checks for a deadlock once, after `deadlock_timeout`. If we were waiting for it at that
    /// instant, it would be the one to fail.
    pub fn await_safe_moment(&self) -> Result<()> {
        let imminent = "select exists (
            select from pg_locks, (select reset_val::int * interval '1ms' from pg_settings where name = 'deadlock_timeout') s(timeout)
            where not granted and clock_timestamp() - waitstart between timeout - interval '200ms' and timeout + interval '50ms')";
        for _ in 0..40 {
            if !self.session.value::<bool>(imminent, &[])? {
                return Ok(());
            }
            self.session.pause(Duration::from_millis(20))?;
        }
        Err(contended("other transactions are queueing for locks"))
    }

    /// Returns true once every row to write is locked and the fold is current, or false at a conflict.
    fn lock_rows(&mut self, failed_attempts: &mut FailedAttempts) -> Result<bool> {
        let mut deadline = None;
        for round in 0.. {
            self.restage()?;
            // Only `cascade` and `overwrite` can still settle an open conflict.
            if !self.stage.open.is_empty() && !self.fold.rules.any(|policy| policy != Policy::Abort) {
                return Ok(false);
            }
            let unlocated: Vec<Oid> =
                self.stage.active().filter(|table| !table.unlocated.is_empty()).map(|table| table.shape.oid).collect();
            if round > 0 && unlocated.is_empty() {
                break;
            }
            if deadline.is_some_and(|deadline| Instant::now() > deadline) && round > 2 * POLLS {
                return Err(self.crowded(failed_attempts, contended("the application keeps writing the damaged rows")));
            }
            let mut differing = RoaringBitmap::new();
            let mut located = RoaringBitmap::new();
            for table in unlocated {
                located |= &self.stage.tables[&table].unlocated;
                differing |= self.lock_round(table, round >= POLLS, failed_attempts)?;
            }
            self.catch_up_on(Some(&located), JOURNAL_WAIT)?;
            // A row that the journal shows written meanwhile was bound to differ.
            self.mark_differing(&(differing - &self.fold.dirty))?;
            deadline.get_or_insert_with(|| Instant::now() + STRAGGLE);
        }
        Ok(true)
    }

    fn lock_round(&mut self, oid: Oid, wait: bool, failed_attempts: &mut FailedAttempts) -> Result<RoaringBitmap> {
        let locking = if self.is_locked(oid) { Locking::None } else { Locking::SkipLocked };
        let table = self.stage.tables.get_mut(&oid).expect("it is staged");
        let mut misses = table.locate(&self.session, &table.unlocated.clone(), locking)?;
        for id in misses.busy.iter().take(if wait { 32 } else { 0 }) {
            let waited = self.await_safe_moment().and_then(|()| {
                self.stage.tables.get_mut(&oid).expect("it is staged").locate(
                    &self.session,
                    &RoaringBitmap::from([id]),
                    Locking::Wait,
                )
            });
            match waited {
                Ok(more) => misses.differing |= more.differing,
                Err(error) if error.is_state("55P03") => {
                    failed_attempts.held = Some((oid, id));
                    return Err(self.crowded(failed_attempts, error));
                }
                Err(error) if error.kind == Kind::Contended => return Err(self.crowded(failed_attempts, error)),
                Err(error) => return Err(error),
            }
        }
        Ok(misses.differing)
    }

    /// Transactions that write several damaged rows each can deadlock with every attempt. A table lock lets them
    /// finish first and the next ones wait.
    fn crowded(&mut self, failed_attempts: &mut FailedAttempts, error: Error) -> Error {
        failed_attempts.crowded += 1;
        if failed_attempts.crowded >= ESCALATE_AFTER {
            for table in self.stage.active().filter(|table| !table.unlocated.is_empty()) {
                if self.locks.iter().all(|(locked, _)| *locked != table.shape.oid) {
                    let lock = TableLock::exclusive(&table.shape.name, "its damaged rows were never all free at once");
                    self.locks.insert(0, (table.shape.oid, lock));
                }
            }
        }
        error
    }
}
