//! The steps of a rehearsal, between the start and the end of protection.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::ops::Range;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::appliance::{Appliance, Undone};
use super::compare::{Rows, Schema, Stage};
use super::documents::{Check, Finding, FindingKind, Rehearsal, Step, UndoStep};
use super::locks::Locks;
use super::{FailOn, Options, command, company};
use crate::error::{Code, Error, Kind, Result};
use crate::jobs::PlanRequest;
use crate::model::{Catalog, EventId, Oid, Outcome, Transaction, name, words};
use crate::postgres::{Session, Settings};
use crate::repair::{OnConflict, Policy};
use crate::select::{Selection, is_bookkeeping, recorded_within};

pub struct Run<'a> {
    pub options: &'a Options,
    pub settings: &'a Settings,
    pub appliance: &'a Appliance,
    pub cancel: CancellationToken,
    pub give_up: CancellationToken,
    pub tell: &'a dyn Fn(&str),
    /// Where the journal was when the last command ended.
    pub idle_since: Cell<EventId>,
}

/// The database as it was found.
struct Start {
    session: Session,
    schema: Schema,
    rows: Rows,
    mark: EventId,
}

impl Rehearsal {
    /// Records a check, and says whether it passed.
    pub(super) fn check(&mut self, name: &'static str, result: Result<()>) -> bool {
        let error = result.err().map(|error| match error.kind {
            Kind::Cancelled => Error::failed(Code::Interrupted, "the rehearsal was interrupted"),
            _ => error,
        });
        let outcome = match &error {
            None => Outcome::Complete,
            Some(error) if error.kind == Kind::Refused => Outcome::Refused,
            Some(_) => Outcome::Failed,
        };
        let error = error.map(|error| *error.problem);
        if self.error.is_none() {
            self.outcome = outcome;
            self.error = error.clone();
        }
        self.checks.push(Check { name, outcome, error });
        outcome == Outcome::Complete
    }
}

fn milliseconds(time: Duration) -> u64 {
    time.as_millis() as u64
}

fn summary(findings: &[Finding]) -> String {
    let mut shown: Vec<_> =
        findings.iter().take(5).map(|finding| format!("{}: {}", finding.object, finding.detail)).collect();
    shown.extend(findings.len().checked_sub(6).map(|more| format!("and {} more", more + 1)));
    shown.join("; ")
}

fn irreversible(why: String, hint: &str) -> Error {
    Error::refused(Code::Irreversible, "the migration is not exactly reversible").detail(why).hint(hint)
}

impl Run<'_> {
    pub fn play(&self, report: &mut Rehearsal) {
        let mut start = match self.start() {
            Ok(start) => start,
            Err(error) => {
                report.check("rehearsal", Err(error));
                return;
            }
        };
        if let Err(error) = self.steps(&mut start, report) {
            report.check("rehearsal", Err(error));
        }
        if report.reversible == Some(true) {
            report.left_behind = Some(Vec::new());
            return;
        }
        match self.put_back(&mut start, &mut report.warnings) {
            Ok(left) => report.left_behind = Some(left),
            Err(error) => report.warnings.push(format!("the database may not be as it was: {}", error.summary())),
        }
    }

    fn start(&self) -> Result<Start> {
        let session = Session::connect(self.settings)?.cancelled_by(&self.give_up);
        // Casts are to mean what they meant to the migration.
        session.run("reset timezone; set client_min_messages = warning; set lock_timeout = '60s'")?;
        (self.tell)("Taking the fingerprint");
        let schema = Schema::read(&session)?;
        let rows = Rows::start(&session)?;
        Ok(Start { session, schema, rows, mark: self.appliance.mark(&self.cancel)? })
    }

    fn require_no_writes(&self, until: EventId) -> Result<()> {
        if self.options.allow_sessions {
            return Ok(());
        }
        company::require_no_writes(self.appliance.transactions(self.idle_since.get()..until)?)
    }

    fn require_alone(&self, session: &Session) -> Result<()> {
        self.options.require_alone(session)?;
        self.require_no_writes(self.appliance.mark(&self.give_up)?)
    }

    /// The tables in which migration tools note what they have run.
    fn bookkeeping(&self, session: &Session) -> Result<BTreeSet<String>> {
        let view = self.appliance.view();

        let tables = view.catalog().all().flatten().map(|version| &version.def);
        let own = tables.filter(|table| is_bookkeeping(&view, table));
        own.map(|table| session.value("select format('%I.%I', $1::text, $2::text)", &[&table.schema, &table.name]))
            .collect()
    }

    /// Runs a command, and returns how that went, with what it committed even if it failed.
    fn command(
        &self,
        session: &Session,
        words: &[OsString],
        (code, what): (Code, &str),
    ) -> Result<(Result<()>, Step, Range<EventId>)> {
        let mut variables = crate::postgres::dump::variables(self.settings, session);
        let is_url = ["postgres://", "postgresql://"].iter().any(|scheme| self.options.source.starts_with(scheme));
        variables.push(("WALBACK_SOURCE", Some(self.options.source.clone())));
        // One that is set may be in a form that only the tool knows.
        if is_url && std::env::var_os("DATABASE_URL").is_none() {
            variables.push(("DATABASE_URL", Some(self.options.source.clone())));
        }
        let first = self.appliance.mark(&self.cancel)?;
        let since = session.value::<String>("select now()::text", &[])?;
        self.require_no_writes(first)?;
        (self.tell)(&format!("Running {what}"));
        let started = Instant::now();
        let ran = command::run(words, &variables, (code, what), &self.cancel);
        let mut step = Step { milliseconds: milliseconds(started.elapsed()), ..Step::default() };
        if self.cancel.is_cancelled() {
            // The server goes on with a statement whose client has died, and would commit it behind our back.
            let sql = "select pg_terminate_backend(pid, 5000) from pg_stat_activity
                       where datname = current_database() and backend_type = 'client backend' and xact_start is not null
                         and backend_start > $1::text::timestamptz and application_name <> current_setting('application_name')";
            session.execute(sql, &[&since])?;
        }
        let events = first..self.appliance.mark(&self.give_up)?;
        self.idle_since.set(events.end);
        let view = self.appliance.view();
        for transaction in self.appliance.transactions(events.clone())? {
            Self::count(view.catalog(), &*transaction?, &mut step);
        }
        Ok((ran, step, events))
    }

    fn count(catalog: &Catalog, transaction: &Transaction, step: &mut Step) {
        let known = step.commands.len();
        step.commands.extend(transaction.notes.iter().filter_map(|(_, note)| crate::select::command(catalog, note)));
        step.rows += transaction.counts.iter().map(|(_, counts)| counts.total()).sum::<u64>();
        step.transactions += u64::from(!transaction.counts.is_empty() || step.commands.len() > known);
    }

    fn steps(&self, start: &mut Start, report: &mut Rehearsal) -> Result<()> {
        let session = &start.session;
        let options = self.options;
        let mut locks = Locks::install(session)?;
        let (ran, step, migration) = locks.during(&Session::connect(self.settings)?, || {
            self.command(session, &options.command, (Code::CommandFailed, "the migration"))
        })??;
        self.appliance.transactions(migration.clone())?.try_for_each(|txn| txn.map(|txn| locks.read(&txn)))?;
        report.migration = Some(step.clone());
        report.locks = locks.finish();
        if !report.check("migration", ran) {
            return Ok(());
        }
        let migrated = Schema::read(session)?;
        let is_idle = self.assess(start, &step, &migrated, report)?;
        if let Some(traffic) = &options.traffic
            && !self.traffic(start, traffic, &migrated, report)?
        {
            return Ok(());
        }
        self.require_alone(&start.session)?;
        let refusal = match &options.down {
            None => self.undo(start, migration, report)?,
            Some(down) => {
                let (ran, step, _) =
                    self.command(&start.session, &command::shell(down), (Code::DownFailed, "the down migration"))?;
                report.down = Some(step);
                if !report.check("down", ran) {
                    return Ok(());
                }
                None
            }
        };
        let verdict = refusal.map_or_else(|| self.compare(start, report), |refusal| Ok(Err(refusal)))?;
        report.reversible = Some(report.check("reversible", verdict));
        self.demands(is_idle && report.differences.is_empty(), report);
        Ok(())
    }

    /// Reports what the migration destroyed, and what the rehearsal cannot prove. Returns whether it changed nothing.
    fn assess(&self, start: &mut Start, step: &Step, migrated: &Schema, report: &mut Rehearsal) -> Result<bool> {
        let session = &start.session;
        let bookkeeping = self.bookkeeping(session)?;
        start.rows.take(session, Stage::Migrated)?;
        report.destroyed = start.rows.destroyed(session, &bookkeeping)?;
        let changes = start.schema.differences(migrated, &BTreeSet::new());
        let is_idle = step.transactions == 0 && changes.is_empty();
        report.destroyed.extend(
            changes
                .into_iter()
                .filter(|found| found.object.starts_with("large object ") && found.kind != FindingKind::Extra),
        );
        let leapt: Vec<_> =
            start.schema.advances(migrated).filter(|(_, by)| *by > step.rows.into()).map(|(name, _)| name).collect();
        report.warnings.extend(
            (!leapt.is_empty())
                .then(|| format!("moved on, which no rollback is asked to take back: {}", words::list(leapt))),
        );
        report.empty_tables =
            start.rows.empty_tables().filter(|table| !bookkeeping.contains(*table)).cloned().collect();
        report.empty_tables.sort_by_key(|table| report.locks.iter().all(|lock| lock.table != *table));
        if !report.empty_tables.is_empty() {
            report.warnings.push(format!("empty tables prove nothing: {}", words::list(&report.empty_tables)));
        }
        Ok(is_idle)
    }

    /// Returns whether the rehearsal can go on.
    fn traffic(&self, start: &mut Start, traffic: &str, migrated: &Schema, report: &mut Rehearsal) -> Result<bool> {
        let session = &start.session;
        let (mut ran, step, events) =
            self.command(session, &command::shell(traffic), (Code::TrafficFailed, "the traffic"))?;
        let written = Schema::read(session)?;
        let changes = migrated.differences(&written, &BTreeSet::new());
        start.schema.expect_drawn(migrated, &written);
        if self.options.down.is_some() {
            report.unproven_tables = self.new_tables(start, events)?;
        }
        if ran.is_ok() && !changes.is_empty() {
            ran = Err(Error::failed(
                Code::TrafficFailed,
                "the traffic changed more than rows, so there is nothing to compare with",
            )
            .detail(summary(&changes))
            .hint("do that before the rehearsal, or in the migration"));
        }
        report.warnings.extend((step.transactions == 0 && ran.is_ok()).then(|| "the traffic wrote nothing".into()));
        report.traffic = Some(step);
        if !report.check("traffic", ran) {
            return Ok(false);
        }
        start.rows.take(session, Stage::Written).map(|()| true)
    }

    /// The tables that were written between two marks and were not there at the start.
    fn new_tables(&self, start: &Start, events: Range<EventId>) -> Result<Vec<String>> {
        let mut tables = BTreeSet::new();
        self.appliance.transactions(events)?.try_for_each(|txn| txn.map(|txn| tables.extend(txn.tables())))?;
        let name = |table: Oid| {
            start.session.value::<String>("select $1::oid::regclass::text", &[&table]).map(|name| (table, name))
        };
        let named = tables.into_iter().map(name).collect::<Result<Vec<_>>>()?;
        Ok(named.into_iter().filter(|(table, name)| !start.rows.knows(*table, name)).map(|(_, name)| name).collect())
    }

    /// Returns why it was refused, if it was.
    fn undo(&self, start: &mut Start, migration: Range<EventId>, report: &mut Rehearsal) -> Result<Option<Error>> {
        (self.tell)("Undoing the migration");
        let mut request = self.options.undo.clone();
        match recorded_within(&self.appliance.view(), migration.clone(), request.select.include_unclear) {
            Ok(None) => {}
            Ok(Some(xids)) => {
                let work = self.appliance.transactions(migration.clone())?.collect::<Result<Vec<_>>>()?;
                let left = work.iter().filter(|txn| !xids.contains(&txn.xid) && txn.tables().next().is_some());
                let left = words::list(left.map(|txn| txn.xid));
                report
                    .warnings
                    .extend((!left.is_empty()).then(|| format!("--migration does not take transaction {left}")));
                request.select =
                    Selection { xid: xids.iter().map(ToString::to_string).collect(), ..Selection::default() };
            }
            Err(error) if error.kind == Kind::Refused => {
                let hint = "--deploy would be refused in production: add --include-unclear here and there, run it in one transaction, or test your own rollback with --down";
                return Ok(Some(irreversible(error.summary(), hint)));
            }
            Err(error) => return Err(error),
        }
        match self.appliance.undo(migration, request, &self.cancel) {
            Ok(None) => Ok(None),
            Ok(Some(Undone { evaluation, preview, execute })) => {
                start.rows.excuse(&start.session, &evaluation)?;
                report.undo = Some(UndoStep {
                    milliseconds: milliseconds(preview + execute),
                    preview_milliseconds: milliseconds(preview),
                    lock_milliseconds: evaluation.lock_milliseconds.unwrap_or_default(),
                    rows: evaluation.rows,
                    steps: evaluation.schema.steps,
                    locks: evaluation.locks,
                });
                Ok(None)
            }
            Err(error) if error.is(Code::LockTimeExceeded) => {
                Err(error.hint("raise --max-lock-time, or plan to undo it in batches"))
            }
            Err(error) if error.kind == Kind::Refused => {
                let hint = if error.is(Code::Conflicts) && report.traffic.is_some() {
                    "if the traffic is in the way, say what becomes of its writes with --carry, --save-later, --fill, --delta or --on-conflict"
                } else {
                    "move that step to a migration of its own, or write a rollback for it and test that with --down"
                };
                Ok(Some(irreversible(error.summary(), hint)))
            }
            Err(error) => Err(error),
        }
    }

    fn differences(
        &self,
        start: &mut Start,
        ignored: &BTreeSet<String>,
        kept: bool,
        unproven: &mut Vec<String>,
    ) -> Result<Vec<Finding>> {
        start.rows.take(&start.session, Stage::RolledBack)?;
        let mut findings = start.schema.differences(&Schema::read(&start.session)?, ignored);
        if let Some(typed) = self.options.undo.save_later.as_ref().filter(|_| kept) {
            let schema = name::parts(typed)?.first().map(|part| name::shown(&part.folded())).unwrap_or_default();
            let is_saved = |word: &str| word == schema || word.starts_with(&format!("{schema}."));
            findings.retain(|finding| finding.kind != FindingKind::Extra || !finding.object.split(' ').any(is_saved));
        }
        findings.extend(start.rows.differences(
            &start.session,
            &|table| !ignored.contains(table),
            (kept, self.options.down.is_some()),
            unproven,
        )?);
        Ok(findings)
    }

    fn compare(&self, start: &mut Start, report: &mut Rehearsal) -> Result<Result<()>> {
        (self.tell)("Comparing");
        // A tool's own rollback may keep a record of itself.
        let ignored = if report.down.is_some() { self.bookkeeping(&start.session)? } else { BTreeSet::new() };
        report.differences =
            self.differences(start, &ignored, report.traffic.is_some(), &mut report.unproven_tables)?;
        let stale = start.rows.differences(
            &start.session,
            &|table| ignored.contains(table),
            (false, false),
            &mut Vec::new(),
        )?;
        report.warnings.extend((!stale.is_empty()).then(|| {
            format!("check that the tool would run the migration again; its records differ: {}", summary(&stale))
        }));
        if !report.unproven_tables.is_empty() {
            let tables = words::list(&report.unproven_tables);
            report.warnings.push(format!(
                "where the traffic wrote to what the migration made or changed, the result cannot be checked: {tables}"
            ));
        }
        let hint = match report.down {
            Some(_) => "mend the down migration; without --down, walback's own undo is rehearsed",
            None => "the undo does not take this back: move that step to a migration of its own",
        };
        Ok(if report.differences.is_empty() { Ok(()) } else { Err(irreversible(summary(&report.differences), hint)) })
    }

    fn demands(&self, is_idle: bool, report: &mut Rehearsal) {
        let unless = |fails: bool, error: Error| if fails { Err(error) } else { Ok(()) };
        if self.options.fail_on.contains(&FailOn::DataLoss) {
            let error = Error::refused(Code::DataLoss, "the migration destroys data")
                .detail(summary(&report.destroyed))
                .hint("if that is meant, leave out --fail-on data-loss");
            report.check("data-loss", unless(!report.destroyed.is_empty(), error));
        }
        let hint = "check that it connects to this database, and that it had not been applied already";
        if self.options.fail_on.contains(&FailOn::NoChange) {
            report.check(
                "no-change",
                unless(is_idle, Error::refused(Code::NoChange, "the migration changed nothing").hint(hint)),
            );
        } else if is_idle {
            report.warnings.push(format!("the migration changed nothing, which proves nothing; {hint}"));
        }
    }

    /// Takes back everything since the start, the traffic too, while the journal can still give back what was lost.
    fn put_back(&self, start: &mut Start, warnings: &mut Vec<String>) -> Result<Vec<Finding>> {
        self.require_alone(&start.session)?;
        (self.tell)("Putting the database back");
        let request = PlanRequest {
            on_conflict: OnConflict::All(Policy::Overwrite),
            skip_irreversible: true,
            ..PlanRequest::default()
        };
        if let Err(error) = self.appliance.undo(start.mark..self.appliance.mark(&self.give_up)?, request, &self.give_up)
        {
            warnings.push(format!("the database could not be put back: {}", error.summary()));
        }
        self.differences(start, &BTreeSet::new(), false, &mut Vec::new())
    }
}
