//! A plan that brings a target in line with the source.
//!
//! It fixes which rows to mend. Its run compares again, and gives those that still differ the source's present values,
//! in one transaction.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, Read};
use std::sync::Arc;

use roaring::RoaringBitmap;
use tokio_util::sync::CancellationToken;

use super::{CompareRequest, CompareSession, Comparer, describe};
use crate::apply::{Locking, Repairs, Stage, Table, as_refusal};
use crate::error::{Code, Error, Kind, Result};
use crate::jobs::{Evaluation, Job, JobKind, Listing, TableRepairs, Transactions};
use crate::model::sql::sql;
use crate::model::{Catalog, Counts, Image, Oid, Relay, Xid, words};
use crate::postgres::Session;
use crate::redo::followers::Followers;
use crate::redo::peer::paired;
use crate::redo::{EqualTables, target};
use crate::repair::{ColumnPlan, RowRepair, TableShape};
use crate::spill::{HashFile, RowId, Store};
use crate::vault;

struct TargetRepairs<'a> {
    comparison: &'a CompareSession,
    /// The position of the pair, the target's row, and the source's.
    rows: Store<(usize, Option<Image>, Option<Image>)>,
}

impl Repairs for TargetRepairs<'_> {
    fn row_repair(&mut self, id: RowId) -> Result<(Oid, RowRepair)> {
        let (pair, current, target) = self.rows.load(id)?;
        Ok((
            self.comparison.pairs[pair].target_table().shape.oid,
            RowRepair { current, wanted: target, ..RowRepair::default() },
        ))
    }

    /// Every column is known, so a row that has changed since it was read is not taken for itself.
    fn table(&mut self, _: &Session, _: &Catalog, table: Oid) -> Result<Table> {
        let pair =
            self.comparison.pairs.iter().find(|pair| pair.target_table().shape.oid == table).expect("it is paired");
        let shape = &pair.target_table().shape;
        let column_plans =
            shape.column_plans.iter().map(|column_plan| ColumnPlan { stable: true, ..column_plan.clone() }).collect();
        Ok(Table::new(
            &Arc::new(TableShape { column_plans, ..(**shape).clone() }),
            self.comparison.bindings.metadata[&pair.binding.index].clone(),
            false,
        ))
    }
}

impl CompareSession {
    /// Names a row across comparisons.
    fn name(table: Oid, digest: u128) -> u128 {
        digest.rotate_left(32) ^ u128::from(table)
    }

    fn tables(&self) -> Vec<Oid> {
        self.pairs.iter().map(|pair| pair.binding.source.oid).collect()
    }

    /// A pair's target is the application's too, and a repair must not take back what it has yet to send.
    fn require_sent(&self, followers: &Followers) -> Result<()> {
        let is_linked = self.progress.as_ref().is_some_and(|own| own.two_way.is_some());
        if !is_linked && self.is_member {
            return Err(Error::refused(Code::NoReverse, "the target is a peer, but no follower leads there from here")
                .detail("the repair would count as its own work, and collide with the others'")
                .hint("repair the nodes in between first, each from its neighbour"));
        } else if self.is_sent || self.progress.as_ref().is_none_or(|own| followers.of_target(&own.id).is_none()) {
            return Ok(());
        }
        Err(Error::refused(Code::ReverseBehind, "the target may have writes that it has yet to send")
            .hint("let the follower in reverse catch up; to discard those writes instead, remove both followers"))
    }

    fn evaluation(&self, counts: &BTreeMap<usize, Counts>) -> Evaluation {
        let table = |(at, counts): (&usize, &Counts)| TableRepairs {
            table: self.pairs[*at].target_table().shape.name.clone(),
            counts: *counts,
            columns: Vec::new(),
        };
        Evaluation {
            rows: counts.values().map(Counts::total).sum(),
            tables: counts.iter().map(table).collect(),
            not_compared: self.found.not_compared.clone(),
            warnings: self.found.warnings.clone(),
            ..Evaluation::default()
        }
    }
}

impl Comparer {
    pub fn preview_repair(
        &self,
        plan: &str,
        request: &CompareRequest,
        cancel: &CancellationToken,
    ) -> Result<Evaluation> {
        let mut comparison = self.open_session(request, cancel)?;
        comparison.require_sent(&self.followers)?;
        let (mut listing, mut counts) =
            (Listing::create(&self.redos.plans.files.file(plan, "changes")?, false)?, BTreeMap::<_, Counts>::new());
        let (tables, shapes): (_, Vec<_>) =
            (comparison.tables(), comparison.pairs.iter().map(|pair| pair.target_table().shape.clone()).collect());
        vault::write_with(&self.redos.plans.files.file(plan, "rows")?, |names| {
            comparison.walk(&mut |at, difference| {
                let repair = describe(&shapes[at], &difference);
                counts.entry(at).or_default().add(repair.op, 1);
                names.write_all(&CompareSession::name(tables[at], difference.digest).to_le_bytes())?;
                listing.push(&repair)
            })
        })?;
        listing.sync()?;
        let target = self.redos.targets.hold_password(plan, &request.target)?;
        self.redos.plans.files.save(plan, "repair", &CompareRequest { target, ..request.clone() })?;
        Ok(Evaluation { sample: std::mem::take(&mut comparison.found.sample), ..comparison.evaluation(&counts) })
    }

    fn repair(
        &self,
        plan: &str,
        request: &CompareRequest,
        job: &mut Job,
        cancel: &CancellationToken,
    ) -> Result<Evaluation> {
        let mut planned = HashFile::new(self.redos.scratch.clone(), 16 << 20);
        let mut name = [0; 16];
        let mut names = vault::open(&self.redos.plans.files.file(plan, "rows")?)?;
        while !names.fill_buf()?.is_empty() {
            names.read_exact(&mut name)?;
            planned.set(u128::from_le_bytes(name), 1)?;
        }
        let known = self.redos.progress_of(&request.target, cancel)?;
        let is_peer =
            known.is_some_and(|own| own.two_way.is_some() && own.journal == self.redos.capture.journal.identity().id);
        let (writer, _) = self.redos.connect_to_apply(&request.target, cancel, is_peer)?;
        let mut comparison = self.open_session(request, cancel)?;
        comparison.require_sent(&self.followers)?;
        let (mut rows, mut counts, mut new, tables) =
            (Store::new(&self.redos.scratch), BTreeMap::<_, Counts>::new(), 0, comparison.tables());
        let names: Vec<_> = comparison.pairs.iter().map(|pair| pair.binding.source.name.clone()).collect();
        let mut unplanned = BTreeSet::new();
        comparison.walk(&mut |at, difference| {
            if planned.get(CompareSession::name(tables[at], difference.digest))? == 0 {
                new += 1;
                unplanned.insert(names[at].clone());
                return Ok(());
            }
            counts.entry(at).or_default().add(crate::model::Op::of(&difference.target, &difference.source), 1);
            let id = rows.allocate();
            rows.save(id, &(at, difference.target, difference.source))
        })?;
        [&comparison.source, &comparison.target].into_iter().try_for_each(|session| session.run("commit"))?;
        let mut evaluation = comparison.evaluation(&counts);
        evaluation.not_compared.extend(
            (new > 0).then(|| format!("{}: they did not differ when the plan was made", words::count(new, "row"))),
        );
        job.progress.phase = "writing".into();
        job.progress.rows_total = evaluation.rows;
        self.redos.jobs.publish(job);

        writer.run("begin; set local lock_timeout = '200ms'")?;
        let ids = (1..=rows.len).collect();
        let is_dry = job.kind == JobKind::DryRun;
        write(&writer, &mut TargetRepairs { comparison: &comparison, rows }, &ids, is_dry, !is_peer)
            .map_err(as_refusal)?;
        job.progress.rows_done = evaluation.rows;
        if is_dry {
            return writer.run("rollback").map(|()| evaluation);
        }
        paired::relay(&writer, if is_peer { &[Relay::Mark] } else { &[] })?;
        let xid: Xid = writer.value::<String>("select pg_current_xact_id()::text", &[])?.parse()?;
        writer.commit().map_err(|error| match error.kind {
            Kind::Unavailable => {
                Error::failed(Code::OutcomeUnknown, "the target went away during the commit").hint("compare again")
            }
            _ => error,
        })?;
        job.committed = true;
        job.transactions = Transactions { count: 1, xids: vec![xid] };
        drop(writer);
        if let Some(equal) = comparison.vouched(|table| !unplanned.contains(&table.table), true) {
            let rewritten = counts.keys().map(|at| comparison.pairs[*at].target_table().shape.oid).collect();
            self.redos.forgive(&request.target, &EqualTables { rewritten, ..equal }, cancel)?;
        }
        Ok(evaluation)
    }
}

fn write(
    session: &Session,
    repairs: &mut TargetRepairs,
    ids: &RoaringBitmap,
    is_dry: bool,
    moves_sequences: bool,
) -> Result<()> {
    let mut stage = Stage::default();
    let catalog = Catalog::default();
    stage.put(session, &catalog, repairs, ids)?;
    for table in stage.tables.values_mut() {
        let misses = table.locate(session, &table.unlocated.clone(), Locking::Wait)?;
        if !(misses.differing | misses.busy).is_empty() {
            return Err(Error::stale(&format!("rows of {} were written while it was compared", table.shape.name)));
        }
        (is_dry && !table.shape.untouched_columns.is_empty())
            .then(|| target::shelter_sequences(session, Some(table.shape.oid)))
            .transpose()?;
    }
    let broken: BTreeSet<_> = stage
        .violations(session, &catalog, " for key share")?
        .into_iter()
        .map(|found| {
            let rows = words::count(found.rows.len(), "row");
            let table = &stage.tables[&found.tables.0].shape.name;
            format!("{rows} of {table} would break {}", found.conflict.constraint.unwrap_or_default())
        })
        .collect();
    if !broken.is_empty() {
        return Err(Error::refused(Code::Constraint, "the repair would break a constraint of the target")
            .detail(words::list(broken))
            .hint("mend those rows in the source, or take in all the tables that a foreign key ties together; let any follower catch up"));
    }
    for (table, _) in stage.order(session)? {
        session.run(sql!("lock table {} in exclusive mode", stage.tables[&table].metadata.relation))?;
    }
    stage.write(session, false)?;
    if moves_sequences && !is_dry { stage.advance_sequences(session) } else { Ok(()) }
}

impl Comparer {
    /// Running it again after a crash does no harm: the rows that it has mended no longer differ.
    pub fn run(&self, mut job: Job, cancel: CancellationToken) -> Job {
        let mut attempt = || {
            let plan = self.redos.plans.get(job.plan.as_deref().unwrap_or_default())?;
            plan.evaluation.error.map_or(Ok(()), |refusal| Err(Error::of(Kind::Refused, refusal)))?;
            let mut request: CompareRequest = self.redos.plans.files.load(&plan.id, "repair")?;
            request.target = self.redos.targets.with_password(&plan.id, &request.target);
            let target =
                self.redos.progress_of(&request.target, &cancel)?.map(|progress| progress.id).unwrap_or_default();
            self.followers.without_follower(&target, || self.repair(&plan.id, &request, &mut job, &cancel))
        };
        match attempt() {
            Ok(evaluation) => job.finish(evaluation, None),
            Err(error) => job.finish(Evaluation::of_error(error.clone()), Some(error.kind)),
        }
        job
    }
}
