//! A rehearsal as text and as JUnit XML.

use std::time::Duration;

use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::{grid, lines};
use crate::error::{Code, Error, Problem, Result};
use crate::model::{Outcome, words};
use crate::rehearse::{Finding, Rehearsal, Step};

/// The JSON has them all.
const LISTED: usize = 40;

fn duration(milliseconds: u64) -> String {
    if milliseconds < 1000 { format!("{milliseconds} ms") } else { format!("{:.1} s", milliseconds as f64 / 1e3) }
}

fn section(title: String, items: impl ExactSizeIterator<Item = String>) -> String {
    let more = items.len().checked_sub(LISTED + 1).map(|more| format!("and {} more", more + 1));
    lines("\n  ", [title].into_iter().chain(items.take(LISTED).map(|item| item.replace('\n', "\\n"))).chain(more))
}

fn findings(title: &str, findings: &[Finding]) -> String {
    if findings.is_empty() { String::new() } else { section(title.into(), findings.iter().map(Finding::describe)) }
}

fn step(name: &str, step: Option<&Step>) -> String {
    step.map_or(String::new(), |Step { milliseconds, transactions, rows, commands }| {
        let transactions = words::count(*transactions, "transaction");
        let rows = words::count(*rows, "row change");
        section(format!("{name}: {}, {transactions}, {rows}", duration(*milliseconds)), commands.iter().cloned())
    })
}

pub fn rehearsal(report: &Rehearsal) -> String {
    let locks = report.locks.iter().map(|lock| {
        let held = lock.milliseconds.map_or("briefly".into(), duration);
        let rewritten = if lock.rewritten { "; the table is rewritten" } else { "" };
        vec![lock.table.clone(), lock.mode.into(), held, format!("blocks {}{rewritten}", lock.blocks)]
    });
    let got_far = report.checks.iter().any(|check| check.name == "migration" && check.error.is_none());
    let or_nothing =
        |title: &str, text: String| if text.is_empty() && got_far { format!("{title} nothing") } else { text };
    let locks = Some(grid("  ", locks)).filter(|grid| !grid.is_empty()).map(|grid| format!("Locked:\n{grid}"));
    let undo = report.undo.as_ref().map(|undo| {
        let [all, preview, locked] =
            [undo.milliseconds, undo.preview_milliseconds, undo.lock_milliseconds].map(duration);
        let title =
            format!("Undo: {all} ({preview} to preview, locks held for {locked}), {}", words::count(undo.rows, "row"));
        section(title, undo.steps.iter().cloned())
    });
    let state = match (&report.left_behind, report.reversible) {
        (_, Some(true)) if !report.unproven_tables.is_empty() => String::new(),
        (_, Some(true)) if report.traffic.is_some() => "The database is as it was, with the traffic's writes.".into(),
        (Some(left), _) if left.is_empty() => "The database is as it was.".into(),
        (Some(left), _) => findings("The database is not as it was:", left),
        (None, _) => String::new(),
    };
    let verdict = match &report.error {
        None if !report.unproven_tables.is_empty() => "Passed, as far as the result can be checked.".into(),
        None if report.down.is_some() => "Passed: the down migration reverses the migration exactly.".into(),
        None => "Passed: the migration is exactly reversible.".into(),
        Some(_) if report.outcome == Outcome::Refused => "Did not pass.".into(),
        Some(_) => "There is no verdict.".into(),
    };
    lines(
        "\n\n",
        [
            step("Migration", report.migration.as_ref()),
            or_nothing("Destroyed:", findings("Destroyed:", &report.destroyed)),
            or_nothing("Locked:", locks.unwrap_or_default()),
            step("Traffic", report.traffic.as_ref()),
            step("Down migration", report.down.as_ref()),
            undo.unwrap_or_default(),
            findings("Differences after the rollback:", &report.differences),
            lines("\n", report.warnings.iter().map(|warning| format!("warning: {warning}"))),
            lines("\n", [verdict, state]),
        ],
    )
}

/// A finding about the migration is a failure, and a command or a rehearsal that failed is an error.
fn case(name: &str, outcome: Outcome, problem: Option<&Problem>, milliseconds: Option<u64>) -> TestCase {
    let kind = if outcome == Outcome::Refused { NonSuccessKind::Failure } else { NonSuccessKind::Error };
    let status = problem.map_or(TestCaseStatus::success(), |problem| {
        let mut status = TestCaseStatus::non_success(kind);
        status.set_type(&problem.code).set_message(&problem.title).set_description(problem.to_string());
        status
    });
    let mut case = TestCase::new(name, status);
    case.set_classname("walback.rehearse").set_time(Duration::from_millis(milliseconds.unwrap_or_default()));
    case
}

pub fn junit(rehearsed: Result<&Rehearsal, &Error>) -> Result<String> {
    let mut suite = TestSuite::new("walback rehearse");
    suite.set_timestamp(chrono::Utc::now());
    match rehearsed {
        Err(error) => suite.add_test_case(case("rehearsal", Outcome::Failed, Some(&error.problem), None)),
        Ok(report) => {
            let time = |name| match name {
                "migration" => report.migration.as_ref().map(|step| step.milliseconds),
                "traffic" => report.traffic.as_ref().map(|step| step.milliseconds),
                "down" => report.down.as_ref().map(|step| step.milliseconds),
                "reversible" => report.undo.as_ref().map(|undo| undo.milliseconds),
                _ => None,
            };
            let cases = report
                .checks
                .iter()
                .map(|check| case(check.name, check.outcome, check.error.as_ref(), time(check.name)));
            suite
                .add_test_cases(cases)
                .add_property(("database", report.database.as_str()))
                .set_system_out(rehearsal(report))
        }
    };
    let mut document = Report::new("walback rehearse");
    let written = document.add_test_suite(suite).to_string();
    written.map_err(|why| Error::failed(Code::Internal, "the JUnit report cannot be made").detail(why.to_string()))
}
