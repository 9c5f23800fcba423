//! `point`.

use std::process::Command;
use std::time::{Duration, Instant};

use clap::Subcommand;
use serde_json::json;

use super::args::Paging;
use super::client::{Client, path};
use super::console::Console;
use super::{render, running};
use crate::error::{Code, Error, Result};
use crate::model::Outcome;
use crate::redo::points::{LEASE, Point, PointKind, PointRequest, Restored};

#[derive(Subcommand)]
pub enum PointCommand {
    /// Save a consistent copy with its exact position, while the application runs
    Create {
        name: String,
        /// Keep no copy, but run this shell command here with the snapshot's id in WALBACK_SNAPSHOT
        #[arg(long, value_name = "CMD", conflicts_with = "external")]
        run: Option<String>,
        /// Keep no copy, but mark the position, for a storage snapshot or a point-in-time restore
        #[arg(long)]
        external: bool,
    },
    /// List points, newest first
    List(Paging),
    /// Delete a point and its copy
    Drop { name: String },
    /// Fill an empty database from a point
    Restore {
        name: String,
        /// A URL, key=value settings, or a name given to `serve` with --named-target
        #[arg(long, env = "WALBACK_TARGET", hide_env_values = true, value_name = "URL")]
        target: String,
    },
}

/// The command runs here and not in `serve`, so that the token is no way to a shell.
fn lend(client: &Client, point: &Point, command: &str) -> Result<Point> {
    let route = |action: &str| path("points", &point.name, action);
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).env("WALBACK_SNAPSHOT", point.snapshot.as_deref().unwrap_or_default());
    let mut child = shell.stdout(std::io::stderr()).spawn()?;
    let mut renewed = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        } else if renewed.elapsed() > LEASE / 6 {
            // If the snapshot is lost, finishing will say so.
            _ = client.post::<Point>(&route("/renew"), &json!({}));
            renewed = Instant::now();
        }
        std::thread::sleep(Duration::from_millis(20));
    };
    if status.success() {
        return client.post(&route("/finish"), &json!({}));
    }
    _ = client.delete::<Point>(&route(""));
    Err(Error::failed(Code::CommandFailed, "the backup command failed, so there is no point")
        .detail(status.to_string()))
}

pub fn run(console: Console, client: &Client, command: PointCommand) -> Result<Outcome> {
    match command {
        PointCommand::Create { name, run, external } => {
            let kind = if external {
                PointKind::External
            } else if run.is_some() {
                PointKind::Lent
            } else {
                PointKind::Saved
            };
            let point: Point =
                console.busy("taking the point", || client.post("/v1/points", &PointRequest { name, kind }))?;
            console.result(&run.map_or(Ok(point.clone()), |command| lend(client, &point, &command))?, render::point)
        }
        PointCommand::List(paging) => running::list(console, client, "/v1/points", &paging, render::points),
        PointCommand::Drop { name } => console.result(&client.delete::<Point>(&path("points", &name, ""))?, |point| {
            format!("Dropped the point {}.", point.name)
        }),
        PointCommand::Restore { name, target } => {
            let restored: Restored = console
                .busy("restoring", || client.post(&path("points", &name, "/restore"), &json!({ "target": target })))?;
            console.result(&restored, render::restored).map(|_| restored.outcome)
        }
    }
}
