//! A rescue as text.

use super::undo::{plan_under, report_of, xids};
use super::{counts, lines, time};
use crate::jobs::{Job, Plan, Transactions};
use crate::model::words::count;
use crate::rescue::Candidates;

const LISTED_BY: &str = "--conflicts";

pub fn rescue_plan(plan: &Plan) -> String {
    let selected = &plan.selected;
    let work = Transactions { count: selected.transactions, xids: selected.xids.clone() };
    let title = match selected.first_time.zip(selected.last_time) {
        Some((first, _)) if work.count == 1 => format!("transaction {}, committed {}", xids(&work), time(first)),
        Some((first, last)) => {
            format!(
                "{} ({}), committed {} to {}",
                count(work.count, "transaction"),
                xids(&work),
                time(first),
                time(last)
            )
        }
        None => "the difference from the earlier copy".into(),
    };
    plan_under(plan, format!("Rescue: undo {title}"), LISTED_BY)
}

pub fn rescue_job(job: &Job, shown: &Plan) -> String {
    report_of(job, Some(shown), ("The rescue".into(), LISTED_BY), "is done, but may not be exact")
}

pub fn candidates(found: &Candidates) -> String {
    let since = format!("{} since the backup of {}", count(found.transactions, "transaction"), time(found.backup_time));
    let head = match found.items.is_empty() {
        true => format!("Nothing to show among {since}."),
        false => format!("The likeliest damage first, among {since}:"),
    };
    let items = found.items.iter().map(|own| {
        let tables = own.tables.iter().map(|table| format!("{}: {}", table.table, counts(&table.counts)));
        let work: Vec<String> = own.ddl.iter().cloned().chain(tables).collect();
        let rest = (work.len() > 10).then(|| format!("and {} more", work.len() - 10));
        let parts = work.into_iter().take(10).chain(rest).chain([own.command.clone()]);
        format!("{}  {}\n  {}", own.xid, time(own.time), lines("\n  ", parts))
    });
    let warnings = found.warnings.iter().map(|warning| format!("warning: {warning}"));
    lines("\n\n", [head].into_iter().chain(items).chain(warnings))
}
