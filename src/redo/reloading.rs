//! Takes a target through a time in which a table was unlogged.
//!
//! The table is emptied at the start, so that the commands of that time do not meet rows which the source no longer had.
//! At the end it gets those of the next table copy. All of that is one transaction in the target.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;

use super::plan::fold::TargetCatalog;
use super::plan::{Binding, LaterCopy, Ledger, Route, UnloggedTime};
use super::replay::{Replay, Work};
use super::{RedoService, target};
use crate::capture::State;
use crate::error::{Error, Result};
use crate::journal::{TableCopy, View};
use crate::model::{ColumnDef, EventId, Oid, SchemaChange, Xid};

/// How long to wait for `serve` to copy a table that has just been rewritten, or logged.
const COPY_WAIT: Duration = Duration::from_secs(20);

impl RedoService {
    /// The first copy of a table since a transaction, and a view that holds all that the copy saw.
    pub fn await_copy(
        &self,
        table: Oid,
        xid: Xid,
        cancel: &CancellationToken,
    ) -> Result<Option<(Arc<TableCopy>, View)>> {
        let (capture, started) = (&self.capture, Instant::now());
        while !cancel.is_cancelled() {
            if let Some(copy) = capture.journal.copies().of(table).into_iter().find(|copy| copy.snapshot.sees(xid)) {
                let view = self.current_view(cancel)?.0;
                return Ok(Some((copy, view)).filter(|(copy, view)| view.position() >= copy.lsn));
            }
            let def = capture.journal.view().catalog().now(table).cloned();
            let is_coming = matches!(capture.state(), State::Streaming)
                && def.is_some_and(|def| capture.scope().is_ok_and(|scope| scope.wants_copy(&def)));
            if !is_coming || started.elapsed() > COPY_WAIT {
                return Ok(None);
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Err(Error::cancelled())
    }

    /// Gives `work` the rows that the table had at the end of that time, in these columns.
    fn with_rows_after(
        &self,
        (time, columns): (&UnloggedTime, &[ColumnDef]),
        cancel: &CancellationToken,
        work: impl FnOnce(&LaterCopy) -> Result<()>,
    ) -> Result<()> {
        let (table, needed) = (time.end.def.oid, columns.iter().map(|column| !column.generated).collect::<Vec<_>>());
        let found = self.await_copy(table, time.end.xid, cancel)?;
        let copy = found.as_ref().map(|(copy, view)| {
            LaterCopy::new(view, copy.clone(), view.catalog().versions_from(table, time.end.since), columns, &needed)
        });
        match copy.transpose()?.flatten() {
            Some(copy) => work(&copy),
            None => Err(time.refusal("there is none, or the table was emptied or altered before it was taken")),
        }
    }

    pub fn check_reload(
        &self,
        view: &View,
        time: &UnloggedTime,
        ledger: &Ledger,
        cancel: &CancellationToken,
    ) -> Result<()> {
        time.check(view, &ledger.unapplied())?;
        self.with_rows_after((time, &time.end.def.columns), cancel, |_| Ok(()))
    }
}

impl Replay<'_> {
    /// The times that a command is in, if it is about one of their tables.
    fn unlogged_times<'v>(&self, view: &'v View, at: EventId, change: &SchemaChange) -> Result<Vec<UnloggedTime<'v>>> {
        let catalog = view.catalog();
        let around = |versions| UnloggedTime::all(versions).find(|time| time.has(at));
        if !change.touched().any(|table| around(catalog.versions(table)).is_some()) {
            return Ok(Vec::new());
        }
        let groups = self.options.standing_groups(view)?;
        let extent = self.options.extent(&groups);
        Ok(catalog.all().filter_map(around).filter(|time| extent.includes(view, time.end.def.oid)).collect())
    }

    fn bind_alike(&mut self, time: &UnloggedTime, ledger: &Ledger) -> Result<std::rc::Rc<Binding>> {
        let (table, unlike) = (time.end.def.oid, || time.refusal("the target does not have it with the same columns"));
        let shape = self.source.shapes.shape(self.source.shapes.root(table)).ok_or_else(unlike)?;
        let binding = self.binder(ledger, None).binding(&shape, table)?;
        match &binding.route {
            Route::Table(target) if target.lacking.is_empty() && target.shape.untouched_columns.is_empty() => {
                Ok(binding)
            }
            _ => Err(unlike()),
        }
    }

    /// Just before a command. Tables that refer to each other can only be emptied together.
    pub fn empty_unlogged(&mut self, at: EventId, change: &SchemaChange, ledger: &Ledger) -> Result<()> {
        let latest = self.source.latest.clone();
        let mut times = self.unlogged_times(&latest, at, change)?;
        times.retain(|time| self.source.shapes.view.catalog().now(time.end.def.oid).is_some());
        let mut tables = Vec::new();
        for time in &times {
            self.redos.check_reload(&latest, time, ledger, &self.cancel)?;
            self.bind_alike(time, ledger)?;
            let found = self.binder(ledger, None).find(time.end.def.oid)?;
            tables.push(found.ok_or_else(|| time.refusal("the target does not have it"))?);
        }
        self.reloads_at = times.iter().map(|time| time.end.since).chain(self.reloads_at).max();
        let Some(first) = times.first() else { return Ok(()) };
        target::truncate(&self.session, &tables)
            .map_err(|error| if error.is_state("0A") { first.refusal(&error.problem.detail) } else { error })
    }

    /// Just after one.
    pub fn reload_logged(&mut self, at: EventId, change: &SchemaChange, ledger: &mut Ledger) -> Result<()> {
        let (latest, redos, cancel) = (self.source.latest.clone(), self.redos, self.cancel.clone());
        for time in self.unlogged_times(&latest, at, change)?.iter().filter(|time| time.end.since == at) {
            time.check(&latest, &ledger.unapplied())?;
            let (binding, leaf) = (&self.bind_alike(time, ledger)?, time.end.def.oid);
            redos.with_rows_after((time, &binding.source.columns), &cancel, |copy| {
                self.apply(&Work::Values { at, binding, leaf, copy, columns: None }, ledger).map(drop)
            })?;
        }
        Ok(())
    }
}
