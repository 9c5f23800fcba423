//! `compare`.

use std::path::PathBuf;

use clap::Args;

use super::args::Running;
use super::client::Client;
use super::console::Console;
use super::{redo, render, running};
use crate::compare::{CompareRequest, Comparison};
use crate::error::Result;
use crate::jobs::{PlanKind, PlanRequest};
use crate::model::Outcome;
use crate::select::{Selection, not_a_password};

#[derive(Args)]
pub struct Compare {
    /// A URL, key=value settings, or a name given to `serve` with --named-target
    #[arg(long, env = "WALBACK_TARGET", hide_env_values = true, value_name = "URL")]
    target: String,
    /// Only these tables; * and ? are wildcards
    #[arg(long, num_args = 1.., value_parser = not_a_password)]
    table: Vec<String>,
    /// A map, as for a redo [default: that of the target's last redo or its follower]
    #[arg(long, value_name = "FILE")]
    map: Option<PathBuf>,
    /// Preview a plan that gives the target the source's rows
    #[arg(long)]
    repair: bool,
    /// Run that plan, and roll back
    #[arg(long, group = "mode", requires = "repair")]
    dry_run: bool,
    /// Run that plan and commit
    #[arg(long, group = "mode", requires = "repair")]
    execute: bool,
    #[command(flatten)]
    running: Running,
}

pub fn run(console: Console, client: &Client, compare: Compare) -> Result<Outcome> {
    let Compare { target, table, map, repair, dry_run, execute, running } = compare;
    let map = map.as_deref().map(redo::read_map).transpose()?;
    if repair {
        let select = Selection { table, ..Selection::default() };
        let request =
            PlanRequest { kind: PlanKind::Repair, select, target: Some(target), map, ..PlanRequest::default() };
        return running::carry_out(console, client, request, [false, dry_run, execute], &running);
    }
    let found: Comparison =
        console.busy("comparing", || client.post("/v1/compare", &CompareRequest { target, table, map }))?;
    console.result(&found, render::comparison).map(|_| found.outcome)
}
