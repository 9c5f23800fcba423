//! Works out what an undo would write, and what stands in its way.
//!
//! Each pass folds the journal, stages the repairs and asks the server about constraints. What the server finds
//! goes back to the rows as conflicts, the policy answers, and the pass repeats until nothing new turns up.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use roaring::RoaringBitmap;
use tokio_util::sync::CancellationToken;

use super::{PlanRequest, Recovery};
use crate::apply::{Facts, Locking, Questions, Resolver, Stage, TableLock, Violation, count_copies};
use crate::error::{Error, Kind, Result};
use crate::journal::View;
use crate::model::{Oid, Snapshot, Xid, words};
use crate::plan::{
    self, Conflict, ConflictKind, Copies, Fold, Lineage, Policy, Roles, RowId, Rules, Selected, Selector, Shape, Shapes,
};
use crate::postgres::Session;

/// Only one backend at a time may be running an undo, even one whose `serve` has died. The bytes spell "walback".
pub const ADVISORY_KEY: i64 = 0x77_61_6c_62_61_63_6b;

/// A plan, as the engine needs it.
pub struct Order {
    pub plan: String,
    pub request: PlanRequest,
    pub selected: Selected,
}

pub enum Purpose {
    /// Only to see what a policy would do.
    Look(Policy, Option<Box<Warm>>),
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
    pub recovery: &'a Recovery,
    pub order: &'a Order,
    pub cancel: CancellationToken,
    pub session: Session,
    pub view: View,
    pub fold: Fold,
    pub stage: Stage,
    /// The rows of the current batch.
    pub batch: Option<RoaringBitmap>,
    /// The table locks to take, in this order.
    pub locks: Vec<(Oid, TableLock)>,
    /// Keys that `overwrite` took back from later rows, by table. Those rows count as selected from then on.
    pub displaced: Vec<(Oid, Conflict, crate::model::Image)>,
    /// Whether the open transaction is the one that writes, and the tables that it has locked.
    pub holding: Option<BTreeSet<Oid>>,
    snapshot: Snapshot,
    questions: Questions<'a>,
    resolvers: BTreeMap<Oid, Resolver>,
    lineage: Option<(usize, Lineage)>,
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

pub fn connect(recovery: &Recovery, cancel: &CancellationToken, exclusive: bool) -> Result<Session> {
    let session = Session::connect(&recovery.capture.settings)?.cancelled_by(cancel);
    session.run(include_str!("../../sql/undo_settings.sql"))?;
    if exclusive {
        session.run(&format!("set local lock_timeout = 0; select pg_advisory_lock({ADVISORY_KEY})"))?;
    }
    Ok(session)
}

fn snapshot(session: &Session) -> Result<Snapshot> {
    session.value::<String>("select pg_current_snapshot()::text", &[])?.parse()
}

/// A repaired value that its column or a constraint rejects is a refusal like any other conflict.
pub fn as_refusal(error: Error) -> Error {
    if error.kind == Kind::Failed && (error.is_state("22") || error.is_state("23")) {
        let refusal =
            Error::refused("constraint", "the database rejects a repaired row").detail(error.problem.detail.clone());
        return refusal.hint("change that constraint, or leave the row out with --except");
    }
    error
}

impl<'a> Undo<'a> {
    /// Judges the undo as of one snapshot.
    pub fn judge(
        recovery: &'a Recovery,
        order: &'a Order,
        mut purpose: Purpose,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let (policy, to_run) = match &purpose {
            Purpose::Look(policy, _) => (*policy, false),
            Purpose::Run => (order.request.on_conflict, true),
        };
        let mut tries = 0;
        loop {
            let warm = if let Purpose::Look(_, warm) = &mut purpose { warm.take() } else { None };
            match Self::judge_once(recovery, order, (policy, to_run), warm, cancel).map_err(as_refusal) {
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
        recovery: &'a Recovery,
        order: &'a Order,
        (policy, to_run): (Policy, bool),
        warm: Option<Box<Warm>>,
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let (session, known) = match warm {
            Some(warm) => (warm.session, Some((warm.stage, warm.view))),
            None => (connect(recovery, cancel, to_run)?, None),
        };
        session.run("begin isolation level repeatable read")?;
        let snapshot = snapshot(&session)?;
        let view = recovery.capture.sync(cancel)?;
        plan::check_gaps(&view, order.selected.first.map_or(view.position(), |(lsn, _)| lsn))?;
        let tables = (policy != Policy::Cascade).then(|| order.selected.tables.clone());
        let roles = Roles::new(&view, &order.selected.changes, tables);
        if roles.selected.ids().is_empty() {
            return Err(Error::refused("already_undone", "the selected work is already undone")
                .detail(format!("transaction {} undid it", words::list(&roles.undone_by)))
                .hint("to bring the work back, undo that transaction"));
        }
        if let Some(xid) = order.selected.xids.iter().find(|xid| !snapshot.sees(**xid)) {
            return Err(Error::stale(&format!("transaction {xid} is still waiting for a synchronous standby")));
        }
        let mut questions = Questions::new(&recovery.capture.settings, cancel);
        let (rules, resolvers) =
            (rules(&session, &view, &order.request, policy)?, resolvers(&mut questions, &view, &order.request)?);
        let selector = Rc::new(Selector::resolve(&view, &Default::default(), &order.request.except)?);
        let fold = Fold::new(roles, rules, selector, &recovery.scratch, cancel);
        let unaltered = |(_, then): &(Stage, View)| std::ptr::eq(then.history(), view.history());
        let stage = known.filter(unaltered).map(|(stage, _)| stage).unwrap_or_default();
        let (batch, locks, displaced, holding, lineage) = Default::default();
        let cancel = cancel.clone();
        let mut undo = Self {
            recovery,
            order,
            cancel,
            session,
            view,
            fold,
            stage,
            batch,
            locks,
            displaced,
            holding,
            snapshot,
            questions,
            resolvers,
            lineage,
        };
        undo.fold_on()?;
        loop {
            undo.restage()?;
            let mut differing = RoaringBitmap::new();
            for table in undo.stage.tables.values_mut() {
                differing |= table.locate(&undo.session, &table.unlocated.clone(), Locking::None)?.differing;
            }
            if !undo.mark_differing(&differing)? && !undo.examine("")? {
                break;
            }
        }
        if undo.stage.open.is_empty() {
            undo.locks = undo.stage.order(&undo.session)?;
            if to_run && order.request.batch_rows.is_some() {
                undo.stage.record_needs(&undo.session)?;
            }
        }
        undo.session.commit()?;
        Ok(undo)
    }

    fn fold_on(&mut self) -> Result<()> {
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
        self.view = self.recovery.capture.sync_within(limit, &self.cancel)?;
        if self.view.history().gaps.len() > gaps {
            return Err(Error::stale("the journal has a new gap"));
        }
        self.fold_on()
    }

    /// Stages the rows that have changed since the last call.
    pub fn restage(&mut self) -> Result<()> {
        let mut rows = std::mem::take(&mut self.fold.dirty);
        if let Some(batch) = &self.batch {
            rows &= batch;
        }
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

    fn obstruct(&mut self, id: RowId, conflict: Conflict) -> Result<bool> {
        let new = !self.fold.row(id)?.has_obstacle(&conflict);
        if new {
            self.fold.update(id, |row| row.obstruct(conflict))?;
        }
        Ok(new)
    }

    /// Returns whether any of the rows was not known to differ.
    pub fn mark_differing(&mut self, rows: &RoaringBitmap) -> Result<bool> {
        rows.iter().try_fold(false, |new, id| Ok(self.obstruct(id, Conflict::new(ConflictKind::RowDiffers))? || new))
    }

    /// Checks the staged repairs, and lets the policy answer. Returns whether another pass is needed.
    pub fn examine(&mut self, parent_lock: &str) -> Result<bool> {
        let policy = self.fold.rules.policy;
        let violations = self.stage.violations(&self.session, self.view.catalog(), parent_lock)?;
        let orphans = self.orphans()?;
        let standing = !violations.is_empty() || !orphans.is_empty();
        if standing && self.batch.is_some() {
            // A batch sees only its own rows. Whether this is a conflict takes the whole plan to tell.
            return Err(Error::stale("later writes keep raising new conflicts"));
        }
        let (mut new, mut grown) = (false, false);
        for violation in violations {
            let (found, displaced) = self.record(violation)?;
            (new, grown) = (new || found, grown || displaced);
        }
        for (id, conflict) in orphans {
            new |= self.obstruct(id, conflict)?;
        }
        if policy == Policy::Cascade && !new {
            grown = self.cascade()?;
        }
        if grown && self.batch.is_some() {
            return Err(Error::stale("new transactions keep depending on the selection"));
        } else if grown {
            self.fold.restart();
            self.stage.clear();
            self.lineage = None;
            self.fold_on()?;
        } else if standing && !new && self.stage.open.is_empty() {
            return Err(Error::refused("constraint", format!("{} cannot keep every constraint whole", policy.name()))
                .hint("preview with --on-conflict abort to see the rows, and leave them out with --except"));
        }
        Ok(new || grown)
    }

    fn orphans(&mut self) -> Result<Vec<(RowId, Conflict)>> {
        if self.batch.is_none() {
            let links = self.stage.links(self.view.catalog());
            if self.lineage.as_ref().is_none_or(|(known, _)| *known < links.len()) {
                self.lineage = Some((links.len(), Lineage::new(links, self.fold.roles.start, &self.recovery.scratch)));
            }
        }
        let rows = self.batch.clone().unwrap_or_else(|| self.fold.all_rows());
        self.lineage.as_mut().map_or(Ok(Vec::new()), |(_, lineage)| lineage.orphans(&self.view, &mut self.fold, &rows))
    }

    /// Puts a violation on its rows, with the later transactions behind it. Returns whether it was new, and whether
    /// `overwrite` added to the selection.
    fn record(&mut self, violation: Violation) -> Result<(bool, bool)> {
        let clues: Vec<_> = violation.clues.iter().map(|(_, clue)| clue).collect();
        let mut later: BTreeMap<RowId, Conflict> = BTreeMap::new();
        let mut displaced = false;
        for ((id, clue), mut culprits) in
            violation.clues.iter().zip(plan::find_culprits(&self.view, &self.fold, &clues)?)
        {
            // Any number of children can refer to a row, but only the last to take a value holds it.
            if violation.conflict.kind != ConflictKind::StillReferenced {
                culprits.drain(..culprits.len().saturating_sub(1));
            }
            let conflict = later.entry(*id).or_insert_with(|| violation.conflict.clone());
            for culprit in culprits {
                conflict.later.extend((conflict.later.len() < 10_000).then_some(culprit.xid));
                if self.fold.rules.policy == Policy::Overwrite && violation.on_key {
                    self.fold.roles.select(&culprit.work);
                    self.displaced.push((
                        clue.table,
                        conflict.clone(),
                        self.fold.row(*id)?.undamaged().unwrap_or_default(),
                    ));
                    displaced = true;
                }
            }
        }
        let mut new = false;
        for id in &violation.rows {
            let mut conflict = later.remove(&id).unwrap_or_else(|| violation.conflict.clone());
            if conflict.later.is_empty() {
                conflict.later = self.fold.row(id)?.writers(&conflict.columns).collect();
            }
            new |= self.obstruct(id, conflict)?;
        }
        Ok((new, displaced))
    }

    /// Adds the later transactions behind the open conflicts to the selection. Returns whether there were any.
    fn cascade(&mut self) -> Result<bool> {
        let mut xids: BTreeSet<Xid> = BTreeSet::new();
        for id in &self.stage.open {
            xids.extend(
                self.fold.row(id)?.verdict(Policy::Cascade).open_conflicts().flat_map(|conflict| &conflict.later),
            );
        }
        let mut grown = false;
        for entry in self
            .view
            .entries(crate::journal::Window::from_event(self.fold.roles.start))?
            .take_while(|_| !xids.is_empty())
        {
            let txn = entry?.txn;
            grown |= xids.contains(&txn.xid) && self.fold.cascade(&self.view, &txn);
        }
        Ok(grown)
    }
}

fn rules(session: &Session, view: &View, request: &PlanRequest, policy: Policy) -> Result<Rules> {
    let mut rules = Rules { policy, ..Rules::default() };
    for typed in &request.delta {
        let bad = |why: String| {
            Error::usage("bad_delta", format!("--delta {typed} cannot be used"))
                .detail(why)
                .hint("name a column of type smallint, integer, bigint, numeric or money as TABLE.COLUMN")
        };
        if crate::model::name::parts(typed)?.len() < 2 {
            return Err(bad("it names no table".into()));
        }
        for (table, number) in plan::resolve_columns(view.catalog(), typed, None)? {
            let name = view.catalog().now(table).and_then(|def| def.column(number)).map(|column| &column.name);
            let facts = Facts::read(session, table)?;
            let column = facts
                .columns
                .iter()
                .find(|column| Some(&column.name) == name)
                .ok_or_else(|| Error::stale("a column was dropped"))?;
            if !plan::supports_delta(column.base_type) || column.expression.is_some() {
                let what = if column.expression.is_some() { "generated" } else { &column.r#type };
                return Err(bad(format!("the column is {what}, so a difference cannot be taken out of it exactly")));
            }
            rules.deltas.insert((table, number));
        }
    }
    Ok(rules)
}

fn resolvers(questions: &mut Questions, view: &View, request: &PlanRequest) -> Result<BTreeMap<Oid, Resolver>> {
    let mut resolvers = BTreeMap::new();
    for typed in &request.resolver {
        let bad = || {
            Error::usage("bad_resolver", format!("--resolver {typed} cannot be used"))
                .hint("write TABLE=FUNCTION, once for each table")
        };
        let (table, function) = typed.rsplit_once('=').ok_or_else(bad)?;
        let roots: BTreeSet<Oid> =
            plan::resolve_tables(view.catalog(), table)?.iter().map(|table| view.catalog().root(*table)).collect();
        // Children by inheritance have row types of their own, and come after their parent.
        let shape = roots.iter().find_map(|root| Shapes::new(view).shape(*root)).ok_or_else(bad)?;
        if resolvers.insert(shape.oid, questions.resolver(&shape, function.trim())?).is_some() {
            return Err(bad());
        }
    }
    Ok(resolvers)
}
