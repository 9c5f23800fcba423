//! `redo`, and the flags that it shares with `follow add`.

use std::path::PathBuf;

use clap::Args;

use super::args::{Running, Selecting};
use super::client::Client;
use super::console::Console;
use crate::error::Result;
use crate::jobs::{Ddl, PlanKind, PlanRequest, SetAsideUnit};
use crate::model::Outcome;
use crate::model::time::ReadTime;
use crate::repair::{MapFile, OnConflict, bad_map};
use crate::select::{Selection, Stop};

#[derive(Args)]
pub struct Replaying {
    /// The copy: a URL, key=value settings, or a name given to `serve` with --named-target
    #[arg(long, env = "WALBACK_TARGET", hide_env_values = true, value_name = "URL")]
    pub target: String,
    /// Leave this work out, as in --except "xid=8841" or --except "table=doc where='tenant = 7'"
    #[arg(long, value_name = "GROUP")]
    pub except: Vec<String>,
    /// For a copy whose start walback cannot find: its point, the LSN before which it holds every commit, or 'now'
    #[arg(long, value_name = "POINT|LSN")]
    pub start_at: Option<String>,
    /// Apply each write to this numeric column as a difference, in later runs too; 'none' forgets earlier ones
    #[arg(long, value_name = "TABLE.COLUMN")]
    pub delta: Vec<String>,
    /// A TOML file that renames and computes columns, or hands tables to functions
    #[arg(long, value_name = "FILE")]
    pub map: Option<PathBuf>,
    /// Whether to replay schema changes [default: as in the target's last run, else on]
    #[arg(long)]
    pub ddl: Option<Ddl>,
    /// What to set aside when a change does not fit [default: transaction; in two-way following, change]
    #[arg(long, value_name = "WHAT")]
    pub set_aside: Option<SetAsideUnit>,
}

#[derive(Args)]
pub struct Redo {
    #[command(flatten)]
    replaying: Replaying,
    /// Apply nothing that committed after this time or LSN
    #[arg(long, value_name = "TIME|LSN")]
    stop_at: Option<String>,
    /// Accept later work that may rest on what is left out, so that the redo can be complete
    #[arg(long, value_name = "POLICY", value_parser = ["keep-later"])]
    on_conflict: Option<String>,
    /// Apply what the same transactions did because of the changes that are left out, such as a cascade's deletes
    #[arg(long)]
    no_dependents: bool,
    /// Run it in one transaction, and roll back
    #[arg(long, group = "mode")]
    dry_run: bool,
    /// Run it and commit
    #[arg(long, group = "mode")]
    execute: bool,
    #[command(flatten)]
    running: Running,
}

impl Replaying {
    /// Its groups with exact times, and its map.
    pub fn read(&self, console: Console, read: ReadTime) -> Result<(Vec<Selection>, Option<MapFile>)> {
        let (_, except) =
            Selecting { select: Selection::default(), except: self.except.clone() }.resolve(console, read)?;
        Ok((except, self.map.as_deref().map(read_map).transpose()?))
    }
}

pub fn read_map(path: &std::path::Path) -> Result<MapFile> {
    MapFile::parse(&crate::files::read_text(path).map_err(|why| bad_map(why.to_string()))?)
}

/// Echoes the instant, unless it was typed that way.
pub fn exact_stop(console: Console, typed: &str, read: ReadTime) -> Result<String> {
    let exact = Stop::parse(typed, read)?.exact();
    if !exact.eq_ignore_ascii_case(typed) {
        console.note(&format!("{typed:?} is {exact}"));
    }
    Ok(exact)
}

pub fn run(console: Console, client: &Client, redo: Redo) -> Result<Outcome> {
    let read: ReadTime = &client.past_times(redo.running.yes);
    let (except, map) = redo.replaying.read(console, read)?;
    let stop_at = redo.stop_at.map(|typed| exact_stop(console, &typed, read)).transpose()?;
    let Replaying { target, start_at, delta, ddl, set_aside, .. } = redo.replaying;
    let request = PlanRequest {
        kind: PlanKind::Redo,
        target: Some(target),
        except,
        start_at,
        stop_at,
        delta,
        map,
        ddl,
        set_aside: set_aside.unwrap_or_default(),
        no_dependents: redo.no_dependents,
        on_conflict: OnConflict::parse(redo.on_conflict.as_slice())?,
        ..PlanRequest::default()
    };
    super::running::carry_out(console, client, request, [false, redo.dry_run, redo.execute], &redo.running)
}
