//! Works out what an undo would write, and what stands in its way.
//!
//! Each pass folds the journal, stages the repairs and asks the server about constraints. What the server finds
//! goes back to the rows as conflicts, the policy answers, and the pass repeats until nothing new turns up.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use roaring::RoaringBitmap;
use tokio_util::sync::CancellationToken;

use super::Undos;
use super::options::{resolvers, rules};
use super::plan::{Copies, Fold, Lineage, check_gaps};
use super::reshape::{Planner, Reshaping};
use super::tally::{Tally, Tallying};
use super::watch::LockWatch;
use crate::apply::{Locking, Questions, Resolver, Stage, TableLock, as_refusal, count_copies};
use crate::ddl::Objection;
use crate::error::{Error, Kind, Result};
use crate::jobs::{Listing, PlanRequest};
use crate::journal::View;
use crate::model::{ChangeSet, Mark, Oid, Snapshot};
use crate::postgres::Session;
use crate::repair::{Conflict, Policy, Shape};
use crate::rows::Shapes;
use crate::select::{Selected, Selector};

/// Only one backend at a time may be running an undo, even one whose `serve` has died. The bytes spell "walback".
pub const ADVISORY_KEY: i64 = 0x77_61_6c_62_61_63_6b;

/// A plan, as the engine needs it.
pub struct Order {
    pub plan: String,
    pub request: PlanRequest,
    pub selected: Selected,
    /// The connection string of `from_copy`.
    pub backup: Option<String>,
}

pub enum Purpose {
    /// Only to see what a policy would do. If there is a tally afterwards, the repairs are listed in the file.
    Look(Policy, Option<Box<Warm>>, Option<PathBuf>),
    /// Waits first for any other run in the database to end.
    Run,
}

/// The connection and the table facts of one look, for the next look at the same plan.
pub struct Warm {
    session: Session,
    stage: Stage,
    view: View,
}

pub struct Undo<'a> {
    pub undos: &'a Undos,
    pub order: &'a Order,
    pub cancel: CancellationToken,
    pub session: Session,
    pub view: View,
    pub fold: Fold,
    pub stage: Stage,
    pub reshaping: Reshaping,
    /// What the rows would not satisfy once the schema is changed, and what could not be tried.
    pub failed_probes: Vec<Objection>,
    pub unchecked: Vec<String>,
    /// It is going to commit.
    pub for_real: bool,
    /// While the open transaction holds locks.
    pub watch: Option<LockWatch>,
    /// The rows of the current batch.
    pub batch: Option<RoaringBitmap>,
    /// The table locks to take, in this order.
    pub locks: Vec<(Oid, TableLock)>,
    /// Keys that `overwrite` took back from later rows, by table. Those rows count as selected from then on.
    pub displaced: Vec<(Oid, Conflict, crate::model::Image)>,
    /// Whether the open transaction is the one that writes, and the tables that it has locked.
    pub holding: Option<BTreeSet<Oid>>,
    /// The work that committed batches have passed over.
    left: ChangeSet,
    pub snapshot: Snapshot,
    questions: Questions<'a>,
    resolvers: BTreeMap<Oid, Resolver>,
    /// Of all rows, for as long as none of them changes.
    pub tally: Option<Tally>,
    /// With the number of foreign keys that it watches.
    pub lineage: Option<(usize, Lineage)>,
}

/// Counting is exact only under a snapshot, or while nobody else can write to the table.
struct LiveCopies<'a> {
    session: &'a Session,
    holding: &'a Option<BTreeSet<Oid>>,
    locks: &'a mut Vec<(Oid, TableLock)>,
}

impl Copies for LiveCopies<'_> {
    fn count(&mut self, shape: &Shape, digests: &[u128]) -> Result<Vec<(u128, i64)>> {
        if self.holding.as_ref().is_some_and(|locked| !locked.contains(&shape.oid)) {
            self.locks.push((
                shape.oid,
                TableLock::exclusive(&shape.name, "it has no key, and its damaged rows are being written"),
            ));
            return Err(Error::new(Kind::Contended, "locked", format!("{} is being written", shape.name)));
        }
        count_copies(self.session, shape, digests)
    }
}

pub fn connect(undos: &Undos, cancel: &CancellationToken, exclusive: bool) -> Result<Session> {
    let session = undos.capture.connect_to_write(cancel)?;
    if exclusive {
        await_other_runs(&session)?;
    }
    Ok(session)
}

fn await_other_runs(session: &Session) -> Result<()> {
    session.run(&format!("set local lock_timeout = 0; select pg_advisory_lock({ADVISORY_KEY})"))
}

fn snapshot(session: &Session) -> Result<Snapshot> {
    session.value::<String>("select pg_current_snapshot()::text", &[])?.parse()
}

impl<'a> Undo<'a> {
    /// Judges the undo as of one snapshot.
    pub fn judge(undos: &'a Undos, order: &'a Order, mut purpose: Purpose, cancel: &CancellationToken) -> Result<Self> {
        let (policy, to_run, listing) = match &purpose {
            Purpose::Look(policy, _, listing) => (*policy, false, listing.clone()),
            Purpose::Run => (order.request.on_conflict, true, None),
        };
        let mut tries = 0;
        loop {
            let warm = if let Purpose::Look(_, warm, _) = &mut purpose { warm.take() } else { None };
            match Self::judge_once(undos, order, (policy, to_run, listing.as_deref()), warm, cancel).map_err(as_refusal)
            {
                Err(error) if matches!(error.kind, Kind::Stale | Kind::Contended) && tries < 3 => tries += 1,
                Err(error) if error.problem.code == "schema_changed" => {
                    return Err(Error { kind: Kind::Refused, ..error });
                }
                Err(error) if error.kind == Kind::Contended => {
                    return Err(Error::failed("locked", "a table of the undo is locked against reading")
                        .detail(error.problem.detail)
                        .hint("let the schema change that holds it end, and try again"));
                }
                judged => return judged,
            }
        }
    }

    pub fn into_warm(mut self) -> Box<Warm> {
        self.stage.clear();
        Box::new(Warm { session: self.session, stage: self.stage, view: self.view })
    }

    fn judge_once(
        undos: &'a Undos,
        order: &'a Order,
        (policy, to_run, listing): (Policy, bool, Option<&Path>),
        warm: Option<Box<Warm>>,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let (session, known) = match warm {
            Some(warm) => (warm.session, Some((warm.stage, warm.view))),
            None => (connect(undos, cancel, to_run)?, None),
        };
        session.run("begin isolation level repeatable read")?;
        let snapshot = snapshot(&session)?;
        let view = undos.capture.sync(cancel)?;
        check_gaps(&view, order.selected.first.map_or(view.position(), |(lsn, _)| lsn))?;
        if let Some(xid) = order.selected.xids.iter().find(|xid| !snapshot.sees(**xid)) {
            return Err(Error::stale(&format!("transaction {xid} is still waiting for a synchronous standby")));
        }
        let mut questions = Questions::new(undos.capture.applier(), cancel);
        let (roles, reshaping) = Planner { undos, session: &session, view: &view, order, policy, cancel }.plan()?;
        let shapes = Shapes::through(&view, reshaping.lens.clone());
        let (mut rules, resolvers) =
            (rules(&session, &shapes, &order.request, policy)?, resolvers(&mut questions, &shapes, &order.request)?);
        rules.resolved = resolvers.keys().copied().collect();
        let selector = Rc::new(Selector::resolve(&view, &Default::default(), &order.request.except)?);
        let fold = Fold::new(roles, rules, reshaping.lens.clone(), selector, &undos.scratch, cancel);
        let unaltered = |(_, then): &(Stage, View)| {
            std::ptr::eq(then.history(), view.history()) && order.selected.commands.is_empty()
        };
        let stage = known.filter(unaltered).map(|(stage, _)| stage).unwrap_or_default();
        let (batch, locks, displaced, holding, lineage, left, failed_probes, unchecked, watch, for_real, tally) =
            Default::default();
        let cancel = cancel.clone();
        let mut undo = Self {
            undos,
            order,
            cancel,
            session,
            view,
            fold,
            stage,
            reshaping,
            failed_probes,
            unchecked,
            watch,
            for_real,
            batch,
            locks,
            displaced,
            holding,
            snapshot,
            questions,
            resolvers,
            lineage,
            left,
            tally,
        };
        undo.fold_on()?;
        undo.stage_all(listing)?;
        undo.settle(to_run)?;
        if !undo.fold.from_backup.is_empty() && undo.fold.from_backup.iter().all(|(_, rows)| *rows == 0) {
            return Err(Error::refused("copy_disagrees", "the backup has no rows in any table that lost them")
                .hint("restore one that was taken before the loss, with its data"));
        }
        undo.session.commit()?;
        Ok(undo)
    }

    /// Repeats the pass until nothing new turns up, under the snapshot that the fold has come to.
    fn settle(&mut self, to_run: bool) -> Result<()> {
        loop {
            self.restage()?;
            let mut differing = RoaringBitmap::new();
            for table in self.stage.tables.values_mut() {
                differing |= table.locate(&self.session, &table.unlocated.clone(), Locking::None)?.differing;
            }
            if !self.mark_differing(&differing)? && !self.examine("")? {
                break;
            }
        }
        self.locks = self.structural_locks();
        if self.stage.open.is_empty() {
            (self.failed_probes, self.unchecked) =
                self.stage.probe(&self.session, &self.fold.shapes(&self.view), &self.reshaping.script.probes)?;
            for (table, lock) in self.stage.order(&self.session)? {
                self.locks.extend(self.locks.iter().all(|(locked, _)| *locked != table).then_some((table, lock)));
            }
            if self.order.request.batch_rows.is_some() {
                self.require_batchable()?;
            }
            if to_run && self.order.request.batch_rows.is_some() {
                self.stage.record_needs(&self.session)?;
            }
        }
        let horizon = self.snapshot.horizon();
        // A row that differs stays staged for as long as its conflict is open.
        let checked = self.stage.tables.values_mut().filter(|_| self.stage.open.is_empty());
        checked.for_each(|table| table.checked_before = table.checked_before.or(Some(horizon)));
        Ok(())
    }

    /// Readies it for a long wait. A staged column of one of the application's types would keep that from being altered.
    pub fn stand_by(&mut self) -> Result<()> {
        let binds = "select exists (select from pg_depend, pg_class c where (classid, objid) = (c.tableoid, c.oid)
                                    and relnamespace = pg_my_temp_schema() and objsubid > 0 and refobjid >= 16384)";
        if self.session.value(binds, &[])? {
            self.session.run("discard temp")?;
            self.restage_all();
        }
        Ok(())
    }

    /// Whether only rows have changed since it was judged.
    pub fn is_current(&self) -> bool {
        std::ptr::eq(self.undos.capture.journal.view().history(), self.view.history())
    }

    /// Makes a preview's judgement that of a run.
    pub fn resume(&mut self) -> Result<()> {
        await_other_runs(&self.session)?;
        self.undos.capture.sync(&self.cancel)?;
        if !self.is_current() {
            return Err(Error::stale("the journal has a new schema change, undo or gap"));
        }
        self.undos.verify(&self.view, &self.reshaping.script)?;
        let has_news = self.undos.capture.journal.view().end() > self.view.end();
        if self.fold.dirty.is_empty() && (self.reshaping.script.probes.is_empty() || !has_news) {
            return Ok(());
        }
        self.session.run("begin isolation level repeatable read")?;
        self.catch_up(std::time::Duration::MAX)?;
        self.stage.tables.values_mut().try_for_each(|table| table.unlocate(&self.session))?;
        self.settle(true).and_then(|()| self.session.commit())
    }

    /// Names what the staged repairs reverse. The last one also names the work that needed no write.
    pub fn mark(&mut self, job: Option<&str>, rows: u64, last: bool) -> Result<Mark> {
        self.left.extend(&self.fold.work_on(&self.stage.passed_over)?);
        let mut reversed = match self.batch.as_ref().filter(|_| !last) {
            Some(batch) => self.fold.work_on(batch)?,
            None => self.fold.roles.selected.clone(),
        };
        // A command that was undone for only some of its tables stays open for the others.
        self.order.selected.spared.keys().for_each(|id| self.left.insert(*id));
        reversed.remove(&self.left);
        let lens = &self.reshaping.lens;
        let opens = last || self.batch.as_ref().is_some_and(RoaringBitmap::is_empty);
        let restored = lens.work.make.iter().filter(|_| opens).map(|line| (*line, lens.target.place(*line))).collect();
        let (journal, plan) = (self.view.identity().id.clone(), self.order.plan.clone());
        let deltas = self.fold.rules.deltas.iter().copied().collect();
        Ok(Mark { journal, plan, job: job.map(str::to_owned), last, rows, reversed, deltas, restored })
    }

    pub fn fold_on(&mut self) -> Result<()> {
        let mut copies = LiveCopies { session: &self.session, holding: &self.holding, locks: &mut self.locks };
        let cascaded = self.fold.roles.cascaded.len();
        self.fold.advance(&self.view, &self.snapshot, &mut copies)?;
        if self.batch.is_some() && self.fold.roles.cascaded.len() > cascaded {
            return Err(Error::stale("new transactions keep depending on the selection"));
        }
        Ok(())
    }

    /// Folds in all that the session can see now. A transaction that it cannot see yet still holds its rows.
    pub fn catch_up(&mut self, limit: std::time::Duration) -> Result<()> {
        self.snapshot = snapshot(&self.session)?;
        let gaps = self.view.history().gaps.len();
        self.view = self.undos.capture.sync_within(limit, &self.cancel)?;
        let is_cut = self.order.selected.first.is_some_and(|(lsn, _)| lsn < self.view.horizon().lsn);
        if self.view.history().gaps.len() > gaps || is_cut {
            return Err(Error::stale("the journal has a new gap"));
        } else if self.reshaping.is_outdated(&self.view) {
            return Err(Error::stale("an object of the undo was altered"));
        }
        self.fold_on()
    }

    fn stage_all(&mut self, listing: Option<&Path>) -> Result<()> {
        let (rows, mut tally) = (self.fold.all_rows(), Tally::default());
        let mut listing = listing.map(|path| Listing::create(path, false)).transpose()?;
        self.resolve(&rows)?;
        self.fold.dirty.clear();
        let mut repairs = Tallying { fold: &mut self.fold, tally: &mut tally, listing: listing.as_mut(), last: 0 };
        self.stage.put(&self.session, self.view.catalog(), &mut repairs, &rows)?;
        self.tally = Some(tally);
        listing.as_mut().map_or(Ok(()), Listing::sync)
    }

    /// Stages the rows that have changed since the last call.
    pub fn restage(&mut self) -> Result<()> {
        let mut rows = std::mem::take(&mut self.fold.dirty);
        if let Some(batch) = &self.batch {
            rows &= batch;
        }
        self.tally.take_if(|_| !rows.is_empty());
        self.resolve(&rows)?;
        self.fold.dirty.clear();
        self.stage.put(&self.session, self.view.catalog(), &mut self.fold, &rows)
    }

    fn resolve(&mut self, rows: &RoaringBitmap) -> Result<()> {
        for (table, resolver) in &self.resolvers {
            let (mut ids, mut cases) = (Vec::new(), Vec::new());
            for id in rows {
                let mut row = self.fold.row(id)?;
                if row.table == *table && row.needs_resolver() {
                    ids.push(id);
                    cases.push([row.before(), row.bad(), Some(row.image)]);
                }
                if ids.len() >= 500 || !ids.is_empty() && Some(id) == rows.max() {
                    let answers =
                        self.questions.resolve(self.fold.shape(*table), resolver, &std::mem::take(&mut cases))?;
                    for (id, answer) in ids.drain(..).zip(answers) {
                        self.fold.update(id, |row| row.resolution = Some(answer))?;
                    }
                }
            }
        }
        Ok(())
    }
}
