//! Plans and jobs as text.

use super::{counts, differences, grid, header, lines, proved, time, values, word};
use crate::error::Code;
use crate::jobs::{Evaluation, Job, JobKind, JobState, Plan, Repair, RowConflict, Transactions, Values};
use crate::model::Outcome;
use crate::model::name::shown;
use crate::model::words::{count, list};
use crate::repair::Rule;

const SAMPLE: usize = 5;

pub(super) fn section(title: &str, body: String) -> String {
    if body.is_empty() { body } else { format!("{title}\n  {}", body.replace('\n', "\n  ")) }
}

pub(super) fn xids(transactions: &Transactions) -> String {
    let shown: Vec<_> = transactions.xids.iter().take(8).collect();
    match transactions.count - shown.len() as u64 {
        0 => list(shown),
        rest => format!("{} and {rest} more", list(shown)),
    }
}

pub fn repairs(repairs: &[Repair]) -> String {
    let row = |repair: &Repair| {
        let what = match (&repair.current, &repair.restored) {
            (Some(current), Some(restored)) => vec![values(&repair.key), differences(current, restored)],
            (current, restored) => current.iter().chain(restored).map(values).collect(),
        };
        [vec![repair.op.name().into(), repair.table.clone()], what].concat()
    };
    grid("", repairs.iter().map(row))
}

pub fn conflicts(conflicts: &[RowConflict]) -> String {
    let state = |image: &Option<Values>| image.as_ref().map_or("(no row)".into(), values);
    let row = |conflict: &RowConflict| {
        let RowConflict { cause, key, old, bad, current, later_xids } = conflict;
        let kind = lines(" ", [word(&cause.kind), cause.constraint.clone().unwrap_or_default()]);
        vec![
            cause.table.clone(),
            values(key),
            kind,
            state(old),
            state(bad),
            state(current),
            list(later_xids),
            word(&cause.settled),
        ]
    };
    grid("", [header("TABLE KEY CONFLICT OLD BAD CURRENT LATER SETTLED")].into_iter().chain(conflicts.iter().map(row)))
}

/// What a plan and a job have in common. `listed_by` is the command that lists all conflicts.
fn findings(evaluation: &Evaluation, listed_by: &str) -> Vec<String> {
    let found = &evaluation.conflicts;
    let groups = found.groups.iter().map(|group| match group.cause.settled {
        Some(how) => format!("{}: {}", group.describe(), word(&how).replace('_', " ")),
        None => group.describe(),
    });
    let sample = (!found.sample.is_empty()).then(|| conflicts(&found.sample[..found.sample.len().min(SAMPLE)]));
    let locks = evaluation.locks.iter().map(|lock| format!("{} in {} mode: {}", lock.table, lock.mode, lock.reason));
    let schema_conflicts = evaluation.schema.conflicts.iter().map(|schema_conflict| match schema_conflict.settled {
        Some(how) => format!("{}: {}", schema_conflict.describe(), word(&how).replace('_', " ")),
        None => schema_conflict.describe(),
    });
    let renumbered = evaluation.renumbered.iter().map(|table| {
        let pairs: Vec<_> = table.mapping.iter().map(|[old, new]| format!("{old} -> {new}")).collect();
        let more = if table.rows > pairs.len() as u64 { ", and so on" } else { "" };
        format!(
            "{}.{} of {} moves up by {}: {}{more}",
            table.table,
            table.column,
            count(table.rows, "later row"),
            table.shift,
            pairs.join(", ")
        )
    });
    let carried = evaluation.carried.iter().filter_map(|carried| {
        let column = carried.column.as_ref().map_or(String::new(), |name| format!(".{}", shown(name)));
        Some(format!("{}{column}, in {}, from {}", carried.table, count(carried.rows?, "row"), carried.from))
    });
    vec![
        section("Schema:", lines("\n", evaluation.schema.steps.clone())),
        section(
            "NOT UNDONE, as they cannot be reversed:",
            lines("\n", evaluation.schema.skipped.iter().map(|step| step.describe())),
        ),
        missing(&evaluation.missing),
        not_compared(&evaluation.not_compared),
        section("Later writes come back into:", lines("\n", carried)),
        section("Renumbered, with the rows that refer to them:", lines("\n", renumbered)),
        section("Schema conflicts:", lines("\n", schema_conflicts)),
        section(&format!("Conflicts (`{listed_by}` lists them all):"), lines("\n", groups.chain(sample))),
        section("Later transactions undone too:", xids(&evaluation.cascaded)),
        section("Table locks (writers wait; for ACCESS EXCLUSIVE so do readers):", lines("\n", locks)),
        lines("\n", evaluation.warnings.iter().map(|warning| format!("warning: {warning}"))),
    ]
}

pub fn missing(lacks: &[String]) -> String {
    section("MISSING:", lines("\n", lacks.to_vec()))
}

pub(super) fn tables(evaluation: &Evaluation) -> String {
    let columns = |names: &[String]| (!names.is_empty()).then(|| format!("restoring {}", list(names)));
    grid(
        "  ",
        evaluation.tables.iter().map(|table| {
            [table.table.clone(), counts(&table.counts)].into_iter().chain(columns(&table.columns)).collect()
        }),
    )
}

pub fn plan(plan: &Plan) -> String {
    let selected = &plan.selected;
    let Some((first, last)) = selected.first_time.zip(selected.last_time) else { return format!("Plan {}", plan.id) };
    let work = Transactions { count: selected.transactions, xids: selected.xids.clone() };
    let when = if work.count == 1 { time(first) } else { format!("{} to {}", time(first), time(last)) };
    let title =
        format!("Plan {}: undo {} ({}), committed {when}", plan.id, count(work.count, "transaction"), xids(&work));
    plan_under(plan, title, &format!("walback plan show {} --conflicts", plan.id))
}

/// `listed_by` is what lists all conflicts.
pub(super) fn plan_under(plan: &Plan, title: String, listed_by: &str) -> String {
    let Plan { selected, evaluation, .. } = plan;
    let how = plan.request.batch_rows.map_or("in one transaction".into(), |rows| format!("in batches of about {rows}"));
    let writes = match evaluation.error {
        None if evaluation.rows == 0 => "No row needs a write.".into(),
        None => format!("Writes {} {how}:", count(evaluation.rows, "row")),
        Some(_) if evaluation.rows > 0 => "If nothing stood in the way, it would write:".into(),
        Some(_) => String::new(),
    };
    let sample =
        if evaluation.error.is_none() { &evaluation.sample[..evaluation.sample.len().min(SAMPLE)] } else { &[] };
    let policies = grid("", plan.policies.iter().map(|tried| vec![tried.policy.name().into(), tried.effect.clone()]));
    let migrations =
        (!selected.migrations.is_empty()).then(|| format!("Migrations: {}", selected.migrations.join(", ")));
    let head = lines("\n", [title, migrations.unwrap_or_default(), writes, tables(evaluation)]);
    let rules =
        section("Standing rules (--no-rules does without):", lines("\n", plan.rules.iter().map(Rule::describe)));
    let mut parts = vec![head, section("For example:", repairs(sample)), rules];
    parts.extend(findings(evaluation, listed_by));
    if let Some(wait) = evaluation.writer_wait.as_ref().filter(|wait| wait.milliseconds >= 500) {
        let seconds = (wait.milliseconds + 500) / 1000;
        parts.push(format!("Writers would wait for roughly {seconds} s; a dry run measures it."));
        parts.extend(wait.batched_command.clone().map(|command| {
            let caveat = if command.contains(" --columns-last") { ", with restored columns last" } else { "" };
            section(&format!("In batches they hardly wait{caveat}:"), command)
        }));
    }
    parts.push(section("What each --on-conflict would do:", policies));
    lines("\n\n", parts)
}

pub fn job(job: &Job, shown: Option<&Plan>) -> String {
    let plan = job.plan.as_deref().unwrap_or("-");
    let listed_by =
        if job.kind == JobKind::Preview { format!("plan show {plan}") } else { format!("job show {}", job.id) };
    let subject = format!("Job {} ({} of plan {plan})", job.id, word(&job.kind));
    report_of(job, shown, (subject, &format!("walback {listed_by} --conflicts")), "is done in part")
}

/// `partly` is the verdict on a run that has ended, and lacks something.
pub(super) fn report_of(job: &Job, shown: Option<&Plan>, (subject, listed_by): (String, &str), partly: &str) -> String {
    let rows = count(job.evaluation.rows, "row");
    let noun = if job.transactions.count == 1 { "transaction" } else { "transactions" };
    let stopped = match (job.state, job.outcome) {
        (JobState::Cancelled, _) => "was cancelled",
        (_, Some(Outcome::Refused)) => "was refused",
        _ => "failed",
    };
    let steps = job.evaluation.schema.steps.len() as u64;
    let rows = if steps > 0 { format!("{rows} and {}", count(steps, "schema object")) } else { rows };
    let skipping = job.outcome == Some(Outcome::Partial) && job.evaluation.error.is_none();
    let verdict = match (if skipping { Some(Outcome::Complete) } else { job.outcome }, job.kind) {
        (None, _) => {
            format!("is {}: {} of {} rows", job.progress.phase, job.progress.rows_done, job.progress.rows_total)
        }
        (Some(Outcome::Complete), JobKind::Execute) => {
            let state = if skipping { partly } else { "is complete" };
            format!("{state}: {rows} repaired in {noun} {}", xids(&job.transactions))
        }
        (Some(Outcome::Complete), JobKind::DryRun) => format!("wrote {rows} and rolled back: it would succeed"),
        (Some(Outcome::Complete), JobKind::Preview) => "is complete".into(),
        (Some(Outcome::Partial), _) => format!(
            "stopped part way: {} of {} rows repaired in {noun} {}",
            job.progress.rows_done,
            job.progress.rows_total,
            xids(&job.transactions)
        ),
        (Some(_), _) if job.evaluation.error.as_ref().is_some_and(|error| error.is(Code::OutcomeUnknown)) => {
            stopped.into()
        }
        (Some(_), _) => format!("{stopped}: nothing was changed"),
    };
    let mut parts = vec![lines("\n", [format!("{subject} {verdict}."), tables(&job.evaluation)])];
    let held = if job.evaluation.locks.is_empty() { None } else { job.evaluation.lock_milliseconds };
    parts.extend(held.map(|held| format!("It held its locks for at most {held} ms at a time.")));
    parts.push(proved(&job.evaluation));
    let known = shown.map(|plan| findings(&plan.evaluation, "")).unwrap_or_default();
    let found = findings(&job.evaluation, listed_by);
    parts.extend(found.into_iter().filter(|part| !known.contains(part)));
    lines("\n\n", parts)
}

pub fn plans(plans: &[Plan]) -> String {
    let row = |plan: &Plan| {
        vec![
            plan.id.clone(),
            time(plan.created_at),
            word(&plan.created_by),
            word(&plan.outcome),
            plan.evaluation.rows.to_string(),
            plan.request.target.as_ref().map_or_else(
                || plan.request.select.to_group(),
                |target| format!("{} onto {target}", word(&plan.request.kind)),
            ),
        ]
    };
    grid("", [header("PLAN CREATED BY PREVIEW ROWS SELECTION")].into_iter().chain(plans.iter().map(row)))
}

pub fn jobs(jobs: &[Job]) -> String {
    let row = |job: &Job| {
        let rows = format!("{}/{}", job.progress.rows_done, job.progress.rows_total);
        vec![
            job.id.clone(),
            time(job.created_at),
            word(&job.started_by),
            word(&job.kind),
            word(&job.plan),
            word(&job.state),
            word(&job.outcome),
            rows,
        ]
    };
    grid("", [header("JOB CREATED BY KIND PLAN STATE OUTCOME ROWS")].into_iter().chain(jobs.iter().map(row)))
}

pub(super) fn not_compared(reasons: &[String]) -> String {
    section("NOT COMPARED:", lines("\n", reasons.to_vec()))
}
