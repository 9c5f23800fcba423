//! Comparisons, and the plans that mend them, as text.

use super::undo::{not_compared, repairs, section, tables};
use super::{grid, header, lines};
use crate::compare::Comparison;
use crate::jobs::Plan;
use crate::model::words::count;

fn warnings(warnings: &[String]) -> String {
    lines("\n", warnings.iter().map(|warning| format!("warning: {warning}")))
}

pub fn comparison(found: &Comparison) -> String {
    let differing: Vec<_> =
        found.tables.iter().filter(|table| table.missing + table.extra + table.changed > 0).collect();
    let rows = differing.iter().map(|table| table.missing + table.extra + table.changed).sum();
    let all = count(found.tables.iter().map(|table| table.source_rows).sum(), "row");
    let verdict = if rows == 0 { "none differs".into() } else { format!("{} to mend", count(rows, "row")) };
    let title =
        format!("Compared {all} of {} with {}: {verdict}.", count(found.tables.len() as u64, "table"), found.target);
    let figures = differing.iter().map(|own| {
        let figures = [own.source_rows, own.target_rows, own.missing, own.extra, own.changed].map(|n| n.to_string());
        [own.table.clone()].into_iter().chain(figures).collect()
    });
    let figures =
        (rows > 0).then(|| grid("", [header("TABLE SOURCE TARGET MISSING EXTRA CHANGED")].into_iter().chain(figures)));
    let next = (rows > 0).then(|| {
        "With --repair it makes a plan that mends them, and `walback plan show --changes` lists them all.".into()
    });
    let sample = section("What the target needs, for example:", repairs(&found.sample));
    let parts =
        [title, figures.unwrap_or_default(), sample, not_compared(&found.not_compared), warnings(&found.warnings)];
    lines("\n\n", parts.into_iter().chain(next))
}

pub(super) fn plan(plan: &Plan) -> String {
    let evaluation = &plan.evaluation;
    let target = plan.request.target.as_deref().unwrap_or_default();
    let writes = match evaluation.rows {
        _ if evaluation.error.is_some() => String::new(),
        0 => "No row needs a write.".into(),
        rows => format!("Writes {} there, in one transaction:", count(rows, "row")),
    };
    let title =
        lines("\n", [format!("Plan {}: bring {target} in line with the source", plan.id), writes, tables(evaluation)]);
    let sample = section("For example:", repairs(&evaluation.sample));
    lines("\n\n", [title, sample, not_compared(&evaluation.not_compared), warnings(&evaluation.warnings)])
}
