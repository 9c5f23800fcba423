//! `purge`, and the limits that `serve` takes.

use std::time::Duration;

use clap::Args;

use super::client::Client;
use super::console::Console;
use super::render;
use crate::error::Result;
use crate::model::{Outcome, time};
use crate::service::retention::{PurgeRequest, Purged};

const SMALLEST_LIMIT: u64 = 1 << 20;

/// `None` is for ever.
#[derive(Clone, Copy)]
pub struct Retain(pub Option<Duration>);

#[derive(Args)]
pub struct Purge {
    /// Discard what committed before this, such as '3d ago' or `now`
    #[arg(long, value_name = "TIME")]
    before: String,
    /// Discard it whatever needs it
    #[arg(long)]
    force: bool,
    /// Only say what would go
    #[arg(long)]
    dry_run: bool,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

pub fn read_retain(typed: &str) -> Result<Retain, String> {
    match humantime::parse_duration(typed) {
        _ if typed.eq_ignore_ascii_case("forever") => Ok(Retain(None)),
        Ok(span) if span >= Duration::from_secs(1) => Ok(Retain(Some(span))),
        _ => Err("write at least a second, like 36h or 7d, or `forever`".into()),
    }
}

/// Units are powers of 1024, as in PostgreSQL's settings.
pub fn read_size(typed: &str) -> Result<u64, String> {
    let size = parse_size::Config::new().with_binary().parse_size(typed).ok().filter(|size| *size >= SMALLEST_LIMIT);
    size.ok_or_else(|| "write at least 1MB, like 500MB or 1.5TB".into())
}

pub fn purge(
    console: Console,
    client: &Client,
    Purge { before: typed, force, dry_run, yes }: Purge,
) -> Result<Outcome> {
    let before = time::format(client.past_times(yes)(&typed)?.first);
    let ask = |dry_run| {
        let request = PurgeRequest { before: before.clone(), force, dry_run };
        console.busy("purging", || client.post::<Purged>("/v1/purge", &request))
    };
    if !yes && !dry_run {
        console.note(&render::purged(&ask(true)?, force));
        console.confirm("Discard it? It can never be undone, redone or exported afterwards.")?;
    }
    let purged = ask(dry_run)?;
    console.result(&purged, |purged| render::purged(purged, force)).map(|_| purged.outcome)
}
