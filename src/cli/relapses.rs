//! `relapses`.

use clap::Args;

use super::args::{Paging, Running};
use super::client::{Client, path};
use super::console::Console;
use super::{render, running};
use crate::api::FromJournal;
use crate::error::Result;
use crate::inspect::Change;
use crate::jobs::{Page, PlanRequest};
use crate::model::Outcome;
use crate::select::Selection;

#[derive(Args)]
pub struct Relapses {
    /// The job that executed the undo
    job: String,
    /// Undo those cells, and roll back
    #[arg(long, group = "mode")]
    dry_run: bool,
    /// Undo those cells
    #[arg(long, group = "mode")]
    execute: bool,
    #[command(flatten)]
    running: Running,
    #[command(flatten)]
    paging: Paging,
}

pub fn run(console: Console, client: &Client, flags: Relapses) -> Result<Outcome> {
    let Relapses { job, dry_run, execute, .. } = flags;
    let found: FromJournal<Page<Change>> = client.get(&path("jobs", &job, "/relapses"), flags.paging.pairs())?;
    super::reading::warn(console, &found.journal);
    if found.answer.items.is_empty() {
        return console.result(&found, |_| format!("No later write has put back a value that {job} took out."));
    } else if dry_run || execute {
        let select = Selection { relapses: vec![job], ..Selection::default() };
        let request = PlanRequest { select, ..PlanRequest::default() };
        return running::carry_out(console, client, request, [false, dry_run, execute], &flags.running);
    }
    let mut document = serde_json::to_value(&found)?;
    document["outcome"] = serde_json::to_value(Outcome::Failed)?;
    console.result(&document, |_| {
        let listed = render::page(&found.answer, render::relapses);
        format!("These put back values that {job} took out:\n{listed}\n\nUndo those cells with `walback relapses {job} --execute`.")
    })?;
    Ok(Outcome::Failed)
}
