//! Makes, stores and reads plans.

use std::sync::Arc;

use chrono::Utc;
use tokio_util::sync::CancellationToken;

use super::UndoService;
use super::evaluate::{Purpose, UndoSession};
use super::plan::FollowedTable;
use super::report::EvaluationBuilder;
use super::spec::UndoSpec;
use crate::apply::unwritten_guard;
use crate::error::{Code, Error, Kind, Result};
use crate::jobs::{Evaluation, LISTED_XIDS, Listing, Plan, PlanKind, PlanRequest, PolicyEffect, SelectedWork, refusal};
use crate::model::{Outcome, words};
use crate::repair::Policy;
use crate::select::Selected;
use crate::vault::{FileReader, Tape};

/// Trying every policy repeats the whole preview for each.
const TRY_POLICIES_UP_TO: u64 = 50_000;

impl UndoService {
    pub fn preview(
        self: &Arc<Self>,
        mut request: PlanRequest,
        by: Option<&str>,
        cancel: &CancellationToken,
    ) -> Result<Plan> {
        let view = self.source.sync_with_catalog(None, cancel)?;
        let rules = if request.no_rules { Vec::new() } else { self.rules()?.rules };
        let typed = request.from_copy.take();
        let backup = typed.as_deref().map(|typed| self.targets.url(typed).map(str::to_owned)).transpose()?;
        request.from_copy = backup.as_deref().map(|url| self.targets.place(url)).transpose()?;
        let mut spec = UndoSpec { plan: String::new(), request, selected: Selected::default(), rules, backup };
        let mut wider = None;
        let selected = refusal(self.select(&view, &spec, &mut wider, cancel))?;
        spec.plan = self.plans.files.new_id();
        let mut plan = Plan {
            id: spec.plan.clone(),
            created_at: Utc::now(),
            created_by: by.map(str::to_owned),
            approvals: Vec::new(),
            outcome: Outcome::Refused,
            request: spec.request.clone(),
            rules: spec.rules.clone(),
            selected: SelectedWork::default(),
            evaluation: Evaluation::default(),
            policies: Vec::new(),
        };
        match selected {
            Err(error) => {
                plan.evaluation = Evaluation::of_error(error);
                self.offer_remedy(&spec, wider, &mut plan.evaluation, cancel)?;
            }
            Ok(selected) => {
                spec.selected = selected.clone();
                plan = self.evaluate_apart(plan, spec, cancel)?;
                if let Some(typed) = &typed {
                    self.plans.files.save(&plan.id, "backup", &self.targets.hold_password(&plan.id, typed)?)?;
                }
                self.plans.files.save(&plan.id, "selection", &selected)?;
            }
        }
        plan.outcome = plan.evaluation.outcome();
        self.plans.files.save(&plan.id, "json", &plan).map(|()| plan)
    }

    /// Returns what a run could go on from.
    pub fn evaluate_plan<'a>(
        &'a self,
        plan: &mut Plan,
        spec: &'a UndoSpec,
        cancel: &CancellationToken,
    ) -> Result<Option<UndoSession<'a>>> {
        let Selected { transactions, xids, migrations, first, last, .. } = &spec.selected;
        let (first_lsn, first_time) = first.unzip();
        let (last_lsn, last_time) = last.unzip();
        let xids = xids.iter().copied().take(LISTED_XIDS).collect();
        plan.selected = SelectedWork {
            transactions: *transactions,
            xids,
            migrations: migrations.clone(),
            first_lsn,
            last_lsn,
            first_time,
            last_time,
        };

        let chosen = spec.request.on_conflict.general();
        let mut last = None;
        plan.evaluation = self.evaluation(spec, (chosen, true), &mut last, cancel)?;
        if plan.evaluation.error.is_some() {
            // The next look needs the memory, and a refused plan is not kept.
            last = None;
            self.offer_remedy(spec, None, &mut plan.evaluation, cancel)?;
        }
        let evaluation = &plan.evaluation;
        let settleable = evaluation.schema.conflicts.iter().any(|conflict| conflict.is_settleable);
        if !settleable
            && evaluation.conflicts.groups.is_empty()
            && evaluation.cascaded.count + evaluation.unchanged_writes.count == 0
        {
            return Ok(last);
        }
        let small = spec.selected.changes.ids().len().max(evaluation.rows) <= TRY_POLICIES_UP_TO;
        let is_possible = |policy: &&Policy| **policy != Policy::Cascade || self.source.has_every_transaction();
        for &policy in Policy::all().iter().filter(is_possible) {
            let tried = match policy == chosen {
                true => Some(evaluation.clone()),
                false => small.then(|| self.evaluation(spec, (policy, false), &mut last, cancel)).transpose()?,
            };
            let effect =
                tried.as_ref().map_or_else(|| format!("{}; preview with it for the figures", policy.meaning()), effect);
            let (outcome, rows) =
                tried.map(|tried| (tried.outcome(), if tried.error.is_some() { 0 } else { tried.rows })).unzip();
            plan.policies.push(PolicyEffect { policy, outcome, rows, effect });
        }
        Ok(last.filter(|undo| undo.fold.rules.policy == chosen))
    }

    /// `last` is the previous look at the same plan, and becomes this one. Only the plan's own look `is_listed`.
    pub fn evaluation<'a>(
        &'a self,
        spec: &'a UndoSpec,
        (policy, is_listed): (Policy, bool),
        last: &mut Option<UndoSession<'a>>,
        cancel: &CancellationToken,
    ) -> Result<Evaluation> {
        let is_wanted = |name| is_listed && (self.lists_repairs || name != "changes");
        let file = |name| is_wanted(name).then(|| self.plans.files.file(&spec.plan, name)).transpose();
        let create = |name| file(name)?.map(|path| Listing::create(&path, false)).transpose();
        match refusal(UndoSession::evaluate(
            self,
            spec,
            Purpose::Preview(policy, last.take().map(UndoSession::into_reusable), file("changes")?),
            cancel,
        ))? {
            Err(error) => create("changes").map(|_| Evaluation::of_error(error)),
            Ok(mut undo) => {
                let rows = undo.fold.all_rows();
                let mut report = EvaluationBuilder::default();
                report.conflicts = create("conflicts")?;
                report.changes = if undo.tally.is_some() { None } else { create("changes")? };
                report.add(&mut undo, &rows, false)?;
                let mut evaluation =
                    report.finish(&undo, &self.source.lists_conflicts("plan", &spec.plan), undo.stage.rows().len());
                if is_listed && evaluation.error.is_none() {
                    // A table that cannot be measured just now is no reason to refuse.
                    evaluation.writer_wait = undo.writer_wait().unwrap_or_default();
                }
                *last = Some(undo);
                Ok(evaluation)
            }
        }
    }

    /// A plan whose selection was refused stays refused.
    pub fn spec(&self, id: &str) -> Result<UndoSpec> {
        let plan = self.plans.get(id)?;
        match (self.plans.files.load(id, "selection"), plan.evaluation.error) {
            (Err(error), Some(problem)) if error.kind == Kind::NotFound => Err(Error::of(Kind::Refused, problem)),
            (selected, _) => {
                let stored: Option<String> =
                    plan.request.from_copy.as_ref().map(|_| self.plans.files.load(id, "backup")).transpose()?;
                let url =
                    |stored: String| self.targets.url(&self.targets.with_password(id, &stored)).map(str::to_owned);
                let backup = stored.map(url).transpose()?;
                Ok(UndoSpec { plan: plan.id, request: plan.request, selected: selected?, rules: plan.rules, backup })
            }
        }
    }

    /// Evaluates the plan anew and writes it as a script to a nameless file.
    pub fn script(&self, id: &str, cancel: &CancellationToken) -> Result<FileReader> {
        let _turn = self.plans.preview_turn(cancel)?;
        if self.plans.get(id)?.request.kind != PlanKind::Undo {
            return Err(Error::usage(Code::NoScript, "only an undo has a script")
                .detail("what it writes depends on what the target accepts at each step")
                .hint("rehearse it with a dry run"));
        }
        let spec = self.spec(id)?;
        let mut undo = UndoSession::evaluate(
            self,
            &spec,
            Purpose::Preview(spec.request.on_conflict.general(), None, None),
            cancel,
        )?;
        let mut report = EvaluationBuilder::default();
        let open = undo.stage.open.clone();
        let rows = undo.stage.rows().len();
        report.add(&mut undo, &open, true)?;
        if let Some(problem) = report.finish(&undo, &self.source.lists_conflicts("plan", id), rows).error {
            return Err(Error::of(Kind::Refused, problem));
        }
        let mark = self.source.has_every_transaction().then(|| undo.mark(None, rows, true)).transpose()?;
        let mut out = Tape::new(&self.scratch)?;
        let mut locks: Vec<_> = undo.locks.iter().filter_map(|(table, lock)| undo.lock_sql(*table, lock)).collect();
        // No staged row shows a write to a value that the journal lacks, or to something that is dropped.
        for table in undo.locks.iter().filter_map(|(table, _)| undo.view.catalog().now(*table)) {
            let is_blurred = |followed: &FollowedTable| followed.shape.stable().count() < followed.shape.columns.len();
            if undo.schema_plan.schema_mapping.shrinks(table.oid)
                || undo.fold.tables.get(&table.root).is_some_and(is_blurred)
            {
                locks.push(unwritten_guard(table, undo.snapshot.horizon()));
            }
        }
        let refreshes = undo.refresh_sql();
        undo.stage.script(
            &mut undo.fold,
            &undo.schema_plan.script,
            (&locks, &refreshes),
            (&spec.plan, mark),
            &mut out,
        )?;
        Ok(out.rewind()?)
    }
}

fn effect(evaluation: &Evaluation) -> String {
    let conflicts = &evaluation.conflicts;
    match &evaluation.error {
        Some(_) if conflicts.open > 0 => {
            format!("changes nothing: {} in conflict", words::count(conflicts.open, "row"))
        }
        Some(problem) => format!("changes nothing: {}", problem.title),
        None => {
            let parts = [
                (conflicts.kept_later, "keeps the later state of", "row"),
                (conflicts.overwritten, "discards later writes to", "row"),
                (evaluation.schema.conflicts.len() as u64, "settles", "schema conflict"),
                (conflicts.resolved, "lets the resolver decide", "row"),
                (evaluation.cascaded.count, "also undoes", "later transaction"),
            ];
            let parts = parts
                .into_iter()
                .filter(|(n, ..)| *n > 0)
                .map(|(n, verb, noun)| format!(", {verb} {}", words::count(n, noun)));
            format!("repairs {}{}", words::count(evaluation.rows, "row"), parts.collect::<String>())
        }
    }
}
