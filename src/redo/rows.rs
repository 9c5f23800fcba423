//! Writes a fold to the target with the undo's stage, and finds the changes to blame when that fails.
//!
//! A change is set aside only once it is certain that it would fail in a batch of its own. Where it is not, the batch
//! is cut, so its size does not change the result.

use std::collections::BTreeMap;
use std::rc::Rc;

use roaring::{RoaringBitmap, RoaringTreemap};

use super::bindings::{Bindings, TableBinder};
use super::peer::plan::Winner;
use super::peer::{Reconciled, paired};
use super::plan::fold::{Context, Mode, RedoFold};
use super::plan::{Binding, Disposition, DivergedRows, Ledger, Route, Row};
use super::replay::{Replay, Work};
use super::{mapped, target};
use crate::apply::{Locking, Repairs, Table, Violation};
use crate::error::{Code, Error, Kind, Result};
use crate::jobs::SetAsideUnit;
use crate::model::run_as::RunAs;
use crate::model::sql::sql;
use crate::model::{Catalog, ChangeSet, EventId, Oid, Relay};
use crate::postgres::Session;
use crate::repair::{ConflictKind, RowRepair, SetAsideKind, SetAsideReason};
use crate::rows::Converter;
use crate::spill::RowId;

/// Rows or calls in one question to the target.
const CHUNK: usize = 500;
/// From so many updates of a table on, locking them apart costs more than a rollback risks.
const WRITE_EARLY_FROM: u64 = 256;
/// Attempts to find the rows behind an error in one transaction. Whatever has not been cleared by then is blamed.
const SEARCHES: usize = 400;
/// Attempts of a two-way follower at one transaction whose rows the application is using.
const LOCK_TRIES: u32 = 5;

struct Blame {
    reason: SetAsideReason,
    events: RoaringTreemap,
    /// It would fail whatever else is in the batch.
    certain: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Calls,
    Rows,
}

/// Some bindings of a fold, no two of which lead to the same table.
struct Round<'a> {
    fold: &'a mut RedoFold,
    known: &'a Bindings,
    by_table: &'a BTreeMap<Oid, Rc<Binding>>,
    converter: &'a dyn Converter,
}

impl Repairs for Round<'_> {
    fn row_repair(&mut self, id: RowId) -> Result<(Oid, RowRepair)> {
        let row = self.fold.row(id)?;
        let target_table = self.fold.bindings[&row.binding].target_table().expect("only such rows are staged");
        Ok((target_table.shape.oid, row.row_repair(target_table, self.converter)?))
    }

    fn table(&mut self, _: &Session, _: &Catalog, table: Oid) -> Result<Table> {
        let binding = &self.by_table[&table];
        let shape = &binding.target_table().expect("it has a table").shape;
        let shared = self.known.source_triggers.get(&binding.index);
        let table = Table::new(shape, self.known.metadata[&binding.index].clone(), false);
        Ok(table.silencing(|name| shared.is_some_and(|names| names.contains(name))))
    }
}

/// An error that the data caused, as opposed to the connection, a lock or the disk.
fn is_rejection(error: &Error) -> bool {
    let classes = ["09", "21", "22", "23", "27", "2F", "38", "39", "44", "54", "55000", "P0"];
    error.is(Code::WriteDiverted) || error.kind == Kind::Failed && classes.iter().any(|class| error.is_state(class))
}

/// The application took a key or a unique value between our look and our write. The next look will see it.
fn overtaken() -> Error {
    Error::new(Kind::Contended, Code::Locked, "the application is writing the same rows")
}

fn blame(fold: &mut RedoFold, rows: &RoaringBitmap, reason: SetAsideReason, certain: bool) -> Result<Blame> {
    let mut events = RoaringTreemap::new();
    for id in rows {
        let mut own = Vec::new();
        fold.events(id, |event| own.push(event))?;
        // What builds on an insert gets a reason of its own once that is set aside.
        let is_new = fold.row(id).is_ok_and(|row| !row.had);
        let only = if is_new { own.iter().min() } else { None };
        events.extend(only.map_or(&own[..], std::slice::from_ref));
    }
    Ok(Blame { reason, events, certain })
}

impl Replay<'_> {
    fn fold(&mut self, work: &Work, ledger: &Ledger) -> Result<RedoFold> {
        match work {
            Work::Retry(retried) => {
                return self.fold_past(
                    ledger,
                    self.progress.position.next,
                    retried,
                    &mut DivergedRows::new(&self.redos.scratch),
                );
            }
            Work::Live(_, events) => self.recall(ledger, events.start)?,
            Work::Values { at, .. } => self.recall(ledger, at + 1)?,
        }
        let mut fold = RedoFold::new(ledger.clone(), Mode::Live, ChangeSet::default(), &self.redos.scratch);
        let naming = self.source.naming(self.options, ledger, None);
        let mut target_catalog =
            TableBinder { session: &self.session, naming, deltas: &self.source.deltas, known: &mut self.bindings };
        let diverged = self.diverged.as_mut().expect("just recalled");
        let peer_writes = match (&mut self.pairing, &work) {
            (Some(pairing), Work::Live(..)) => Some(&mut pairing.peer_writes),
            _ => None,
        };
        let mut context =
            Context { shapes: &self.source.shapes, target_catalog: &mut target_catalog, diverged, peer_writes };
        if let Work::Values { binding, leaf, copy, columns, .. } = work {
            copy.rows(&self.redos.scratch, &mut |image| match columns {
                Some(columns) => fold.take_values(&mut context, binding, *leaf, &image, columns),
                None => fold.add(binding, Row::inserted(&image, Disposition::Apply)),
            })?;
        } else if let Work::Live(entries, events) = work {
            for entry in entries.iter() {
                let own = entry.txn.events.start.max(events.start)..entry.txn.events.end.min(events.end);
                fold.take(&mut context, entry, own, self.progress.position.held.contains(&entry.txn.xid))?;
                if fold.hazard.is_some() {
                    break;
                }
            }
        }
        Ok(fold)
    }

    fn orphans(&mut self, fold: &mut RedoFold, ledger: &Ledger) -> Result<Vec<Blame>> {
        let naming = self.source.naming(self.options, ledger, None);
        let mut target_catalog =
            TableBinder { session: &self.session, naming, deltas: &self.source.deltas, known: &mut self.bindings };
        let mut none = DivergedRows::new(&self.redos.scratch);
        let diverged = self.diverged.as_mut().unwrap_or(&mut none);
        let peer_writes = self.pairing.as_mut().map(|pairing| &mut pairing.peer_writes);
        let found = fold.orphans(&mut Context {
            shapes: &self.source.shapes,
            target_catalog: &mut target_catalog,
            diverged,
            peer_writes,
        })?;
        found.into_iter().map(|(reason, rows)| blame(fold, &rows, reason, false)).collect()
    }

    /// Applies the work, and enters what did not fit in the ledger. Or it does nothing, and says how many of the
    /// transactions to try instead.
    pub fn apply(&mut self, work: &Work, ledger: &mut Ledger) -> Result<Option<usize>> {
        let entries = if let Work::Live(entries, _) = work { *entries } else { &[] };
        let cut = |event: EventId| Some(entries.partition_point(|entry| entry.txn.events.end <= event).max(1));
        let whole = self.options.set_aside_unit == SetAsideUnit::Transaction
            && !matches!(work, Work::Live([only], part) if only.txn.events != *part);
        self.bindings.forget_counts();
        // The application may be waiting for a row that an earlier delivery has locked.
        let mut tries =
            if self.pairing.as_ref().is_some_and(|pairing| pairing.turn.holds_rows) { LOCK_TRIES } else { 0 };
        loop {
            let mut fold = self.fold(work, ledger)?;
            if self.bindings.answer(&self.session)? {
                continue;
            } else if let Some(at) =
                entries.iter().position(|entry| Some(entry.txn.xid) == fold.hazard).filter(|at| *at > 0)
            {
                return Ok(Some(at));
            } else if fold.found_misfits && whole {
                let first = (fold.ledger.pending().ids() - ledger.pending().ids()).min().unwrap_or_default();
                if entries.len() > 1 {
                    return Ok(cut(first));
                }
                ledger.aside = std::mem::take(&mut fold.ledger.aside);
                self.spread(work, ledger)?;
                continue;
            }
            let mut blames =
                if matches!(work, Work::Values { .. }) { Vec::new() } else { self.orphans(&mut fold, ledger)? };
            if blames.is_empty() {
                blames = match self.attempt(&mut fold, work)? {
                    Ok(blames) => blames,
                    Err((_, error)) if error.kind == Kind::Contended && entries.len() > 1 => {
                        return Ok(Some(entries.len() / 2));
                    }
                    Err((_, error)) if error.kind == Kind::Contended && tries < LOCK_TRIES => {
                        tries += 1;
                        continue;
                    }
                    Err((_, error)) if !is_rejection(&error) || matches!(work, Work::Values { .. }) => {
                        return Err(error);
                    }
                    Err(_) if entries.len() > 1 => return Ok(Some(entries.len() / 2)),
                    Err((part, error)) => self.search(&mut fold, work, part, &error)?,
                };
            }
            let Some(first) = blames.first() else {
                fold.collided.values().for_each(|winner| fold.ledger.collisions.add(winner.as_ref()));
                *ledger = match (work, &mut self.diverged) {
                    (Work::Live(..), Some(diverged)) => fold.settle(diverged)?,
                    _ => fold.ledger,
                };
                return Ok(None);
            };
            if let Work::Values { .. } = work {
                return Err(Error::refused(
                    Code::ValuesUnknown,
                    format!("the values from a later copy of {} do not fit the target", first.reason.object),
                )
                .detail(&first.reason.reason)
                .hint("make the target's rows the source's, or leave the table out with --except"));
            } else if entries.len() > 1 && (whole || blames.iter().any(|blame| !blame.certain)) {
                return Ok(cut(blames.iter().filter_map(|blame| blame.events.min()).min().unwrap_or_default()));
            }
            let known = ledger.pending();
            let for_a_person = fold.collided.values().flatten().filter(|winner| **winner == Winner::Person);
            for_a_person.for_each(|winner| ledger.collisions.add(Some(winner)));
            for Blame { reason, events, .. } in &blames {
                let changes = ledger.aside_for(reason);
                match work {
                    Work::Retry(retried) => changes.extend(&retried.restricted_to(events)),
                    _ => events.iter().for_each(|id| changes.insert(id)),
                }
            }
            if ledger.pending() == known {
                return Err(Error::failed(Code::Internal, "the redo makes no headway")
                    .detail(&blames[0].reason.reason)
                    .hint("please report this"));
            } else if whole {
                self.spread(work, ledger)?;
            }
        }
    }

    /// Sets aside the rest of each transaction of the work that has a change set aside.
    fn spread(&self, work: &Work, ledger: &mut Ledger) -> Result<()> {
        match work {
            Work::Live(entries, _) => ledger.set_aside_whole(&entries[0].txn, None),
            Work::Retry(retried) => {
                let ids = ledger.pending().ids() & retried.ids();
                for entry in self.source.latest.holders(&ids)? {
                    ledger.set_aside_whole(&entry?.txn, Some(retried));
                }
            }
            Work::Values { .. } => {}
        }
        Ok(())
    }

    /// Writes all of the fold or none of it. The inner error is one after which the transaction can go on.
    fn attempt(&mut self, fold: &mut RedoFold, work: &Work) -> Result<Result<Vec<Blame>, (Part, Error)>> {
        let rows = fold.rows.values().fold(RoaringBitmap::new(), |all, rows| all | rows);
        if rows.is_empty() && fold.calls.len == 0 {
            return Ok(Ok(Vec::new()));
        }
        self.session.run("savepoint walback_batch")?;
        let mut wrote = fold.calls.len > 0;
        let done = match self.call(fold, (1..=fold.calls.len).collect()) {
            Err(error) => Err((Part::Calls, error)),
            Ok(()) => self.write(fold, work, &rows, true, &mut wrote).map_err(|error| (Part::Rows, error)),
        };
        let is_shared = self.pairing.is_some();
        let done = done.map_err(|(part, error)| match is_shared && error.is_state("23505") && part == Part::Rows {
            true => (part, overtaken()),
            false => (part, error),
        });
        match &done {
            Err((_, error))
                if !(matches!(error.kind, Kind::Failed | Kind::Refused)
                    || is_shared && error.kind == Kind::Contended) =>
            {
                return Err(error.clone());
            }
            Ok(blames) if blames.is_empty() || !wrote => self.session.run("release walback_batch")?,
            _ => {
                self.session.run("rollback to walback_batch; release walback_batch")?;
                self.stage.roll_back();
            }
        }
        Ok(done)
    }

    /// Bisects one transaction's rows or calls for those behind an error. Nothing of it stays.
    fn search(&mut self, fold: &mut RedoFold, work: &Work, part: Part, error: &Error) -> Result<Vec<Blame>> {
        self.session.run("savepoint walback_search")?;
        let all: RoaringBitmap = (1..=fold.calls.len).collect();
        let mut pending: Vec<RoaringBitmap> = match part {
            Part::Calls => vec![all],
            Part::Rows => self.call(fold, all).map(|()| fold.rows.values().rev().cloned().collect())?,
        };
        let everything = pending.clone();
        let mut blames = Vec::new();
        let mut tries = 0;
        while let Some(some) = pending.pop() {
            tries += 1;
            self.session.run("savepoint walback_part")?;
            let done = match part {
                Part::Calls => self.call(fold, some.clone()).map(|()| Vec::new()),
                Part::Rows => self.write(fold, work, &some, false, &mut false),
            };
            self.session.run(if done.is_ok() {
                "release walback_part"
            } else {
                "rollback to walback_part; release walback_part"
            })?;
            match done.inspect_err(|_| self.stage.roll_back()) {
                Ok(found) => blames.extend(found),
                Err(other) if !is_rejection(&other) => return Err(other),
                // A part can clash with a row that another part would have moved out of its way.
                Err(other) if other.sqlstate != error.sqlstate => {}
                Err(other) if some.len() == 1 || tries >= SEARCHES => {
                    blames.push(self.rejected(fold, part, &some, &other)?)
                }
                Err(_) => {
                    let first: RoaringBitmap = some.iter().take(some.len() as usize / 2).collect();
                    pending.extend([some - &first, first]);
                }
            }
        }
        self.session.run("rollback to walback_search; release walback_search")?;
        self.stage.roll_back();
        match blames.is_empty() {
            true => everything.iter().map(|all| self.rejected(fold, part, all, error)).collect(),
            false => Ok(blames),
        }
    }

    fn rejected(&self, fold: &mut RedoFold, part: Part, some: &RoaringBitmap, error: &Error) -> Result<Blame> {
        let first = some.min().expect("an error has a cause");
        let binding = if part == Part::Rows { fold.row(first)?.binding } else { fold.calls.load(first)?.binding };
        let said: String = error.problem.detail.chars().take(300).collect();
        let reason = SetAsideReason::new(SetAsideKind::Rejected, &fold.bindings[&binding].source.name, said);
        if part == Part::Rows {
            return blame(fold, some, reason, true);
        }
        let calls = some.iter().map(|id| fold.calls.load(id)).collect::<Result<Vec<_>>>()?;
        Ok(Blame { reason, events: calls.into_iter().flat_map(|call| call.events).collect(), certain: true })
    }

    fn call(&self, fold: &mut RedoFold, calls: RoaringBitmap) -> Result<()> {
        if self.dry && !calls.is_empty() {
            target::shelter_sequences(&self.session, None)?;
        }
        for ids in calls.iter().collect::<Vec<_>>().chunks(CHUNK) {
            let chunk = ids.iter().map(|id| fold.calls.load(*id)).collect::<Result<Vec<_>>>()?;
            for run in chunk.chunk_by(|a, b| a.binding == b.binding) {
                let binding = &fold.bindings[&run[0].binding];
                let Route::Function(function) = &binding.route else { unreachable!("only such a table has calls") };
                mapped::call(&self.session, function, &binding.source, run)?;
            }
        }
        Ok(())
    }

    /// Gives each row the values of its computed columns.
    fn compute(&self, fold: &mut RedoFold, binding: &Binding, rows: &RoaringBitmap) -> Result<()> {
        let target_table = binding.target_table().expect("it has rows");
        let fed = target_table
            .feeds
            .iter()
            .zip(&target_table.shape.columns)
            .filter_map(|(feed, column)| Some((feed.computed.as_ref()?, column)));
        for ids in rows.iter().take_while(|_| fed.clone().next().is_some()).collect::<Vec<_>>().chunks(CHUNK) {
            let mut chunk = ids.iter().map(|id| fold.row(*id)).collect::<Result<Vec<_>>>()?;
            let images: Vec<_> =
                chunk.iter().flat_map(|row| [if row.had { row.have() } else { row.want() }, row.want()]).collect();
            chunk.iter_mut().for_each(|row| row.computed.clear());
            let owner = RunAs::owner_of(&self.session, target_table.shape.oid)?;
            for column in fed.clone() {
                let values = mapped::compute(&self.session, &owner, &binding.source, column, &images)?;
                chunk.iter_mut().zip(values.as_chunks::<2>().0).for_each(|(row, pair)| row.computed.push(pair.clone()));
            }
            ids.iter().zip(&chunk).try_for_each(|(id, row)| fold.save(*id, row))?;
        }
        Ok(())
    }

    /// Writes some rows, unless it finds any to blame. Without `checked`, constraints are left to the server.
    fn write(
        &mut self,
        fold: &mut RedoFold,
        work: &Work,
        some: &RoaringBitmap,
        checked: bool,
        wrote: &mut bool,
    ) -> Result<Vec<Blame>> {
        let mut waiting: Vec<_> =
            fold.rows.iter().map(|(binding, rows)| (fold.bindings[binding].clone(), rows & some)).collect();
        waiting.retain(|(_, rows)| !rows.is_empty());
        while !waiting.is_empty() {
            let mut by_table = BTreeMap::new();
            let mut rows = RoaringBitmap::new();
            let mut compared = Reconciled::default();
            for (binding, own) in std::mem::take(&mut waiting) {
                let shape = binding.target_table().expect("it has rows").shape.clone();
                if by_table.contains_key(&shape.oid) {
                    waiting.push((binding, own));
                    continue;
                }
                if self.dry && !shape.untouched_columns.is_empty() {
                    target::shelter_sequences(&self.session, Some(shape.oid))?;
                }
                self.compute(fold, &binding, &own)?;
                if self.pairing.is_some() && binding.is_compared() && !matches!(work, Work::Values { .. }) {
                    self.reconcile(fold, &binding, &own, &mut compared)?;
                }
                self.stage
                    .tables
                    .retain(|oid, table| *oid != shape.oid || std::sync::Arc::ptr_eq(&table.shape, &shape));
                by_table.insert(shape.oid, binding);
                rows |= own;
            }
            if !compared.for_a_person.is_empty() {
                let collided = compared.for_a_person.into_iter();
                return collided.map(|(reason, id)| blame(fold, &RoaringBitmap::from([id]), reason, true)).collect();
            }
            let blames = self.examine(fold, work, &by_table, &rows, checked, wrote)?;
            if blames.is_empty() {
                for (table, _) in self.stage.order(&self.session)? {
                    self.session
                        .run(sql!("lock table {} in exclusive mode", self.stage.tables[&table].metadata.relation))?;
                }
                *wrote = true;
                self.stage.write(&self.session, false)?;
                paired::relay(&self.session, &compared.notes)?;
                let asks = compared.notes.iter().any(|note| matches!(note, Relay::Row(_)));
                self.pairing.iter_mut().for_each(|pairing| pairing.turn.asks |= asks);
                // A sequence that moved past the other side's values might no longer keep out of their way.
                if checked && !self.dry && self.pairing.is_none() {
                    self.stage.advance_sequences(&self.session)?;
                }
            }
            self.stage.empty(&self.session)?;
            if !blames.is_empty() {
                return Ok(blames);
            }
        }
        Ok(Vec::new())
    }

    /// Stages the rows, finds and locks them, and checks the constraints.
    fn examine(
        &mut self,
        fold: &mut RedoFold,
        work: &Work,
        by_table: &BTreeMap<Oid, Rc<Binding>>,
        rows: &RoaringBitmap,
        checked: bool,
        wrote: &mut bool,
    ) -> Result<Vec<Blame>> {
        let session = &self.session;
        let catalog = Catalog::default();
        let mut round = Round { fold, known: &self.bindings, by_table, converter: &*self.converter };
        self.stage.put(session, &catalog, &mut round, rows)?;
        if checked && self.pairing.is_none() && self.stage.active().all(|table| table.metadata.triggers.is_empty()) {
            let is_due = |table: &&mut Table| {
                table.updates.len() >= WRITE_EARLY_FROM && table.is_direct() && table.is_unconstrained()
            };
            for table in self.stage.tables.values_mut().filter(is_due) {
                *wrote = true;
                table.write_early(session, None)?;
            }
        }
        let mut blames = Vec::new();
        let mut needless = RoaringBitmap::new();
        for (oid, table) in self.stage.tables.iter_mut().filter(|(_, table)| !table.unlocated.is_empty()) {
            let mut missing = table
                .locate(session, &table.unlocated.clone(), Locking::Wait)
                .map(|misses| misses.differing | misses.busy)?;
            for id in missing.clone() {
                let mut row = round.fold.row(id)?;
                // The target is as it should be without it.
                if matches!(work, Work::Values { .. }) || !row.wanted && (row.unborn || matches!(work, Work::Retry(_)))
                {
                    row.had = false;
                    row.wanted = false;
                    round.fold.save(id, &row)?;
                    needless.insert(id);
                    missing.remove(id);
                }
            }
            let reason =
                SetAsideReason::new(SetAsideKind::RowMissing, &by_table[oid].source.name, "the target has no such row");
            blames.extend((!missing.is_empty()).then(|| blame(round.fold, &missing, reason, true)).transpose()?);
        }
        if !needless.is_empty() {
            self.pairing.iter_mut().for_each(|pairing| pairing.turn.misses_rows = true);
            self.stage.put(session, &catalog, &mut round, &needless)?;
        }
        if !blames.is_empty() {
            return Ok(blames);
        }
        self.stage.active().try_for_each(|table| table.complete(session))?;
        let violations = if checked { self.stage.violations(session, &catalog, " for key share")? } else { Vec::new() };
        violations.iter().map(|violation| self.violated(fold, &by_table[&violation.tables.0], violation)).collect()
    }

    fn violated(&self, fold: &mut RedoFold, binding: &Binding, violation: &Violation) -> Result<Blame> {
        if violation.on_key && self.pairing.is_some() && binding.is_compared() {
            return Err(overtaken());
        }
        let (own, other) = violation.tables;
        let is_growing = |table: Oid| {
            self.stage.tables.get(&table).is_none_or(|table| {
                table.deletes.is_empty() && table.metadata.constrained(&table.shape).all(|at| !table.changed[at])
            })
        };
        // While a table only gains rows, the order in which it does so cannot be what stands in their way.
        let inserts = violation.rows.is_subset(&self.stage.tables[&own].inserts);
        let same_key = || {
            binding.target_table().is_some_and(|target_table| {
                target_table.shape.key.iter().map(|at| target_table.feeds[*at].direct).eq(binding
                    .source
                    .key
                    .iter()
                    .copied()
                    .map(Some))
            })
        };
        let (what, certain) = match violation.conflict.kind {
            ConflictKind::ValueTaken => {
                ("another row has its key or unique value", violation.on_key && same_key() && is_growing(own))
            }
            ConflictKind::ParentGone => ("the row that it refers to is missing", other.is_some_and(is_growing)),
            ConflictKind::StillReferenced => ("other rows refer to it", false),
            _ => ("it fails the check", false),
        };
        let why = format!("{what} ({})", violation.conflict.constraint.as_deref().unwrap_or_default());
        blame(
            fold,
            &violation.rows,
            SetAsideReason::new(SetAsideKind::Constraint, &binding.source.name, why),
            inserts && certain,
        )
    }
}
