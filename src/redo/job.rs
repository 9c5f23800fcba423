//! A redo as a plan and its jobs. The plan fixes where to stop and what to leave out; the target says where to start.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::documents::RedoOptions;
use super::doubts::lacked_large_objects;
use super::plan::{Coverage, Ledger, LeftOutWork, Mapping, Position, check_coverage, check_not_held};
use super::replay::{Replay, Source, end_at};
use super::summary::survey;
use super::{RedoService, mapped, missing, start};
use crate::apply::SqlEvaluator;
use crate::ddl::Proved;
use crate::error::{Code, Error, Kind, Result};
use crate::jobs::{Evaluation, Job, JobKind, PlanRequest};
use crate::journal::{View, Window};
use crate::model::{EventId, Oid, time, words};
use crate::select::{Selector, Stop, accepts_a_lapse, matches_nothing};

/// How long a run keeps trying a target that is unreachable or locked, and gets no further.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
struct RedoSpec {
    #[serde(rename = "terms")]
    options: RedoOptions,
    from: Position,
    to: Position,
    omitted: LeftOutWork,
    exposed: Vec<Oid>,
    #[serde(default)]
    missing: Vec<String>,
    warnings: Vec<String>,
    #[serde(skip)]
    proved: Proved,
}

/// Refuses to stop at a place that a target, which lacks the events from `next` on, has gone past.
pub fn check_not_past(view: &View, next: EventId, stop: Option<Stop>) -> Result<()> {
    let last = view.entries(Window { events: 0..next, ..Window::default() })?.next_back().transpose()?;
    last.map(|last| last.txn).filter(|last| stop.is_some_and(|stop| !stop.admits(last))).map_or(Ok(()), |last| {
        Err(Error::refused(Code::AlreadyApplied, "the target is past the place to stop at")
            .detail(format!(
                "it holds transaction {}, which committed at {} with LSN {}",
                last.xid,
                time::format(last.time),
                last.lsn
            ))
            .hint("start from an older copy"))
    })
}

impl RedoService {
    /// The journal, brought up to date if the source can be reached. If it cannot, a sentence says so.
    pub fn current_view(&self, cancel: &CancellationToken) -> Result<(View, Option<String>)> {
        match self.capture.sync(cancel) {
            Err(error) if error.kind == Kind::Unavailable => Ok((
                self.capture.journal.view(),
                Some(format!(
                    "the source cannot be reached, and may have later work than the journal: {}",
                    error.problem.detail
                )),
            )),
            synced => Ok((synced?, None)),
        }
    }

    pub fn preview(
        &self,
        plan: &str,
        request: &PlanRequest,
        options: RedoOptions,
        cancel: &CancellationToken,
    ) -> Result<Evaluation> {
        let (session, server) = self.connect(&options.target, cancel, false)?;
        // Without the source, `current_view` says what that means.
        _ = self.capture.reconcile(cancel);
        let (view, stale) = self.current_view(cancel)?;
        let progress = start::locate(self, (&session, &server), &view, &options)?;
        let from = progress.position.clone();
        let mut ledger = self.records.ledger(&progress)?;
        Source::deltas(&view, &options)?;
        session.run("begin read only")?;
        for function in
            Mapping::resolve(view.catalog(), &options.map)?.rules().filter_map(|rule| rule.function.as_ref())
        {
            mapped::find_function(&session, function)?;
        }
        let stop = request.stop_at.as_deref().map(|typed| Stop::parse(typed, &time::zoned)).transpose()?;
        check_not_past(&view, from.next, stop)?;
        let (to, later) = end_at(&view, &from, stop)?;
        let mut groups =
            options.except.iter().map(|group| Selector::of_group(&view, group)).collect::<Result<Vec<_>>>()?;
        let Coverage { exposed, reloads } = check_coverage(&view, (&from, &to), &options.extent(&groups))?;
        let mut evaluator = SqlEvaluator::new(self.capture.applier(), cancel);
        let is_reached = later.is_some() || matches!(stop, Some(Stop::Lsn(last)) if last <= view.position());
        let mut missing = missing::unseen_changes(&view, &options, &groups, |change| {
            change.to_lsn > from.lsn && change.from_lsn < to.lsn
        })?;
        let has_source = stale.is_none();
        if let Some(stale) = stale {
            missing.extend((!is_reached).then_some(stale).into_iter().chain(missing::sequence_positions(&view)));
        } else {
            missing.extend(self.lacked_settings(&session, &options)?);
        }
        let mut warnings = Vec::new();
        for (group, typed) in groups.iter_mut().zip(&options.except) {
            let earlier = check_not_held(&view, group, (&from, &ledger), &mut evaluator)?;
            let later =
                LeftOutWork::find(&view, std::slice::from_mut(group), from.next..view.end(), &mut evaluator, None)?;
            if !earlier && later.changes.is_empty() && !accepts_a_lapse(&view, &group.include) {
                return Err(matches_nothing(typed, "the work that the target lacks"));
            }
            warnings.extend(group.include.warnings.iter().cloned());
        }
        let dependents = (!request.no_dependents).then_some(&*self.scratch);
        let omitted = LeftOutWork::find(&view, &mut groups, from.next..view.end(), &mut evaluator, dependents)?;
        warnings.extend(evaluator.finish()?);
        let mut all = omitted.clone();
        let events = from.next..to.next;
        self.complete_omitted(&mut all, &view, &options, &ledger, &events)?;
        all.enter(&mut ledger, events.clone());
        for time in reloads.iter().filter(|time| !from.held.contains(&time.end.xid)) {
            self.check_reload(&view, time, &ledger, cancel)?;
            let table = time.end.def.qualified();
            warnings
                .push(format!("{table} was unlogged on the way, so all its rows are replaced from a later table copy"));
        }
        missing.extend(lacked_large_objects(&view, &options, Window { events, ..Window::default() }, &ledger.skipped)?);
        missing.extend(self.doubts(&view, &options, (&ledger.skipped, to.next), has_source, cancel)?);
        let options = RedoOptions { target: self.targets.hold_password(plan, &options.target)?, ..options };
        let spec = RedoSpec { options, from, to, omitted, exposed, missing, warnings, proved: Proved::default() };
        self.plans.files.save(plan, "redo", &spec)?;
        spec.report(self, &view, &ledger, &spec.to)
    }
}

impl RedoSpec {
    fn report(&self, redos: &RedoService, view: &View, ledger: &Ledger, reached: &Position) -> Result<Evaluation> {
        let mut evaluation = survey(view, &self.options, ledger, (&self.from, reached), &self.exposed)?;
        evaluation.schema.proved = (self.proved.objects > 0).then_some(self.proved);
        evaluation.missing.extend(self.missing.iter().cloned());
        evaluation.warnings.extend(self.warnings.iter().cloned());
        evaluation.redo.as_mut().expect("a survey has it").target = redos.targets.place(&self.options.target)?;
        Ok(evaluation)
    }

    /// Another run may have moved the target since the preview.
    fn check(&self, replay: &Replay) -> Result<()> {
        let reached = replay.progress.position.next;
        let mut applied = self.omitted.changes.clone();
        applied.remove(&replay.ledger.skipped);
        let why = match reached < self.from.next {
            true => "it is further back than it was".to_owned(),
            false if applied.ids().min().is_some_and(|first| first < reached) => {
                "another run has applied work that this plan leaves out".into()
            }
            false if reached > self.to.next => "another run has taken it past the end of this plan".into(),
            false => return Ok(()),
        };
        Err(Error::refused(Code::TargetMoved, "the target is not where the plan found it")
            .detail(why)
            .hint("preview the redo again"))
    }

    fn attempt(
        &mut self,
        redos: &RedoService,
        job: &mut Job,
        cancel: &CancellationToken,
        latest: &mut Option<(Position, Ledger)>,
    ) -> Result<()> {
        let view = redos.capture.journal.view();
        let dry = job.kind == JobKind::DryRun;
        let mut replay = Replay::open(redos, &self.options, &view, dry, cancel)?;
        self.check(&replay)?;
        replay.begin()?;
        // A later run must leave out what was named here and lies past the stop.
        self.omitted.enter(&mut replay.ledger, self.to.next..view.end());
        job.progress.phase = "applying".into();
        let mut passed = |replay: &Replay| {
            let (position, ledger) = replay.durable();
            job.committed |= !dry && position.next > self.from.next;
            job.progress.rows_done = replay.progress.position.next - self.from.next;
            job.progress.batches += 1;
            redos.jobs.publish(job);
            if latest.as_ref().is_none_or(|(known, _)| known != position) {
                *latest = Some((position.clone(), ledger.clone()));
            }
        };
        let done =
            replay.advance(&view, self.to.next, self.omitted.clone(), &mut passed).and_then(|()| replay.commit());
        passed(&replay);
        self.proved += replay.proved;
        done?;
        *latest = Some((replay.progress.position.clone(), replay.ledger.clone()));
        if dry {
            return replay.session.run("rollback");
        }
        // Where the source is gone, the last reading must do.
        if redos.samples.take(&redos.capture).is_err() {
            self.missing.extend(missing::sequence_positions(&view).filter(|lack| !self.missing.contains(lack)));
        }
        replay.advance_sequences()
    }
}

impl RedoService {
    /// Also takes up a job that was cut off: the target knows how far it got.
    pub fn run(&self, mut job: Job, cancel: CancellationToken) -> Job {
        let plan = job.plan.clone().unwrap_or_default();
        let mut spec: RedoSpec =
            match (self.plans.files.load(&plan, "redo"), self.plans.get(&plan).map(|plan| plan.evaluation.error)) {
                (_, Ok(Some(refusal))) => {
                    job.finish(Evaluation::of_error(Error::of(Kind::Refused, refusal)), Some(Kind::Refused));
                    return job;
                }
                (Ok(spec), _) => spec,
                (Err(error), _) => {
                    job.finish(Evaluation::of_error(error), Some(Kind::Failed));
                    return job;
                }
            };
        spec.options.target = self.targets.with_password(&plan, &spec.options.target);
        job.progress.rows_total = spec.to.next - spec.from.next;
        let mut latest = None;
        let mut moved_at = Instant::now();
        let ended = loop {
            let done = job.progress.rows_done;
            match spec.attempt(self, &mut job, &cancel, &mut latest) {
                Err(error)
                    if matches!(error.kind, Kind::Unavailable | Kind::Contended | Kind::Stale)
                        && job.kind == JobKind::Execute =>
                {
                    moved_at = if job.progress.rows_done > done { Instant::now() } else { moved_at };
                    if moved_at.elapsed() > PATIENCE {
                        break Err(error);
                    }
                    job.progress.phase = format!(
                        "waiting, as {}",
                        error.problem.title.replace("the database", "the target").replace("the application", "someone")
                    );
                    self.jobs.publish(&job);
                    std::thread::sleep(Duration::from_millis(250));
                }
                ended => break ended,
            }
        };
        let view = self.capture.journal.view();
        let reported = latest.as_ref().map(|(reached, ledger)| spec.report(self, &view, ledger, reached));
        let mut evaluation = reported.and_then(Result::ok).unwrap_or_default();
        let kind = ended.as_ref().err().map(|error| error.kind);
        evaluation.error = ended.err().map(|error| *error.problem);
        if let Some((problem, work)) = evaluation.error.as_mut().zip(evaluation.redo.as_ref())
            && job.committed
        {
            let done = format!(
                "{} had been applied; the same `walback redo` again goes on from there",
                words::count(work.applied, "transaction")
            );
            problem.detail = [std::mem::take(&mut problem.detail), done].join("; ").trim_start_matches("; ").to_owned();
        }
        job.finish(evaluation, kind);
        job
    }
}
