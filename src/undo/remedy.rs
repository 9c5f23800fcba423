//! Looks for the request that gets past a refusal without destroying later data. Only one that has been tried is offered.

use std::collections::BTreeSet;

use tokio_util::sync::CancellationToken;

use super::UndoService;
use super::saving::schema_named;
use super::spec::UndoSpec;
use crate::error::{Code, Kind, Result};
use crate::jobs::{Evaluation, PlanRequest, refusal};
use crate::journal::View;
use crate::model::name::shown;
use crate::repair::{ConflictKind, OnConflict, Policy, RuleKind};
use crate::select::{Selection, ruled_columns};

/// A flag can bring other conflicts to light.
const ROUNDS: usize = 6;

fn free_schema(view: &View) -> Option<String> {
    let mut names = (1..).map(|n| if n == 1 { "saved".into() } else { format!("saved_{n}") });
    names.find(|name| schema_named(view.catalog(), name).is_none())
}

/// The request with an answer to each open conflict.
fn settling(view: &View, mut request: PlanRequest, evaluation: &Evaluation) -> Option<PlanRequest> {
    for conflict in evaluation.schema.conflicts.iter().filter(|conflict| conflict.settled.is_none()) {
        match conflict.kind.as_str() {
            "later_data" if request.save_later.is_none() => request.save_later = free_schema(view),
            "name_taken" if request.save_later.is_some() => request.save_later = free_schema(view),
            // To leave those as they are would give them another meaning.
            "other_unit" | "reference_moved" | "name_traded" => return None,
            _ if conflict.is_settleable && conflict.kind != "later_data" => {
                request.on_schema_conflict = Some(Policy::KeepLater)
            }
            _ => {}
        }
    }
    // A merge repairs more than to let the later value win.
    let rewritten = evaluation
        .conflicts
        .sample
        .iter()
        .filter(|own| own.cause.settled.is_none() && own.cause.kind == ConflictKind::CellChanged);
    let known = request.merge.len();
    for conflict in rewritten {
        for column in conflict
            .old
            .iter()
            .flat_map(|old| old.keys())
            .map(|name| format!("{}.{}", conflict.cause.table, shown(name)))
        {
            let merged = |typed: &String| ruled_columns(view.catalog(), RuleKind::Merge, typed).ok();
            let is_new =
                |own: BTreeSet<_>| request.merge.iter().filter_map(merged).all(|known| !known.is_superset(&own));
            if merged(&column).is_some_and(is_new) {
                request.merge.push(column);
            }
        }
    }
    let open = evaluation.conflicts.groups.iter().filter(|group| group.cause.settled.is_none());
    let mut open: Vec<&str> = open.map(|group| group.cause.table.as_str()).collect();
    if request.merge.len() > known || open.is_empty() {
        return Some(request);
    }
    let (general, mut tables) = (request.on_conflict.general(), request.on_conflict.tables());
    open.sort_unstable();
    open.dedup();
    request.on_conflict = if general == Policy::Abort && tables.is_empty() {
        OnConflict::All(Policy::KeepLater)
    } else {
        tables.retain(|(table, _)| !open.contains(table));
        OnConflict::of(general, tables.into_iter().chain(open.into_iter().map(|table| (table, Policy::KeepLater))))
    };
    Some(request)
}

impl UndoService {
    /// Adds a remedy to the evaluation of a refused undo, if there is one. `wider` is the selection that its refusal offers.
    pub fn offer_remedy(
        &self,
        spec: &UndoSpec,
        mut wider: Option<Selection>,
        evaluation: &mut Evaluation,
        cancel: &CancellationToken,
    ) -> Result<()> {
        let view = self.source.view();
        let (mut spec, mut last) = (spec.clone(), evaluation.clone());
        let is_unclear = evaluation.error.as_ref().is_some_and(|problem| problem.is(Code::MigrationUnclear));
        for _ in 0..ROUNDS {
            let Some(problem) = &last.error else { break };
            let mut request = spec.request.clone();
            match wider.take() {
                Some(wider) => request.select = Selection { include_unclear: request.select.include_unclear, ..wider },
                // Only an operator who has seen those transactions can tell whose they are.
                None if problem.is(Code::MigrationUnclear) && is_unclear => request.select.include_unclear = true,
                None if problem.is(Code::Conflicts) => match settling(&view, request, &last) {
                    Some(settled) => request = settled,
                    None => return Ok(()),
                },
                None => {}
            }
            if request == spec.request {
                return Ok(());
            }
            let is_reselected = request.select != spec.request.select;
            spec.request = request;
            last = match self.try_out(&view, &mut spec, is_reselected, &mut wider, cancel) {
                Err(error) if error.kind == Kind::Cancelled => return Err(error),
                tried => tried.unwrap_or_else(Evaluation::of_error),
            };
        }
        if let Some(problem) = evaluation.error.as_mut().filter(|_| last.error.is_none()) {
            let request = spec.as_typed(spec.request.clone())?;
            problem.command = Some(request.command());
            evaluation.remedy = Some(Box::new(request));
        }
        Ok(())
    }

    fn try_out(
        &self,
        view: &View,
        spec: &mut UndoSpec,
        is_reselected: bool,
        wider: &mut Option<Selection>,
        cancel: &CancellationToken,
    ) -> Result<Evaluation> {
        if is_reselected {
            match refusal(self.select(view, spec, wider, cancel))? {
                Ok(selected) => spec.selected = selected,
                Err(error) => return Ok(Evaluation::of_error(error)),
            }
        }
        self.evaluation(spec, (spec.request.on_conflict.general(), false), &mut None, cancel)
    }
}
