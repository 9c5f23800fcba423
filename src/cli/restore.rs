//! `restore`.

use std::path::PathBuf;

use clap::Args;
use serde::Serialize;

use super::args::Global;
use super::client::Client;
use super::console::Console;
use super::render;
use crate::demo::{self, Throwaway};
use crate::error::Result;
use crate::model::Outcome;
use crate::model::keywords::shell_word;
use crate::restore::{PastDatabase, PastRequest};
use crate::select::not_a_password;

#[derive(Args)]
pub struct Restore {
    /// The moment: a time or an LSN
    #[arg(long, value_name = "TIME|LSN", required_unless_present = "stop")]
    as_of: Option<String>,
    /// An empty database: a URL, key=value settings, or a named target [default: a throwaway server on this machine]
    #[arg(long, env = "WALBACK_TARGET", hide_env_values = true, value_name = "URL")]
    target: Option<String>,
    /// Only this table; * and ? are wildcards
    #[arg(long, value_name = "TABLE", num_args = 1.., value_parser = not_a_password)]
    table: Vec<String>,
    /// Make the roles that the target's server lacks, with no right to log in
    #[arg(long)]
    create_roles: bool,
    /// Stop and delete the throwaway server in this directory
    #[arg(long, value_name = "DIR", conflicts_with = "as_of")]
    stop: Option<PathBuf>,
}

#[derive(Serialize)]
struct Restored {
    #[serde(flatten)]
    database: PastDatabase,
    /// These are set for a throwaway server.
    url: Option<String>,
    dir: Option<PathBuf>,
}

pub fn run(console: Console, global: &Global, flags: Restore) -> Result<Outcome> {
    if let Some(dir) = flags.stop {
        demo::stop(&dir)?;
        return console.result(&serde_json::json!({ "dir": dir }), |_| "The server is stopped and deleted.".into());
    }
    let client = Client::new(global)?;
    let as_of = super::redo::exact_stop(console, &flags.as_of.unwrap_or_default(), &client.past_times(false))?;
    let target = flags.target.filter(|target| !target.is_empty());
    let server = target.is_none().then(|| console.busy("starting a server", Throwaway::start)).transpose()?;
    let url = server.as_ref().map(|server| server.url.clone());
    let request = PastRequest {
        as_of,
        target: target.or(url.clone()).unwrap_or_default(),
        table: flags.table,
        create_roles: flags.create_roles || server.is_some(),
    };
    let database: PastDatabase = console.busy("restoring", || client.post("/v1/restore", &request))?;
    let restored = Restored { database, url, dir: server.map(Throwaway::keep) };
    console.result(&restored, |restored| {
        let server = restored.url.as_ref().zip(restored.dir.as_ref()).map(|(url, dir)| {
            let stop = shell_word(&dir.display().to_string());
            format!(
                "\n\nIt is on a throwaway server:\n  {url}\nStop and delete that with `walback restore --stop {stop}`."
            )
        });
        render::past_database(&restored.database) + &server.unwrap_or_default()
    })?;
    Ok(restored.database.outcome)
}
