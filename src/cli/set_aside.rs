//! `set-aside`.

use std::io::Write;

use clap::Subcommand;

use super::args::Paging;
use super::client::Client;
use super::console::Console;
use super::render;
use crate::apply::RestoredBackup;
use crate::error::Result;
use crate::jobs::Page;
use crate::model::Outcome;
use crate::redo::{AsideChange, AsideChoice, AsideOutcome};

#[derive(Subcommand)]
pub enum AsideCommand {
    /// List the changes with their reasons, in the source's order
    List {
        /// Only those of this follower or target
        #[arg(long)]
        target: Option<String>,
        #[command(flatten)]
        paging: Paging,
    },
    /// Print all of them as JSON Lines, with their whole rows
    Export {
        /// Only those of this follower or target
        #[arg(long)]
        target: Option<String>,
    },
    /// Apply those that fit now, as if in their turn
    Retry(AsideChoice),
    /// Give changes up for good
    Discard(AsideChoice),
}

fn page(client: &Client, target: Option<&String>, paging: &Paging) -> Result<Page<AsideChange>> {
    // A password has no place in a URL, and the host and database are enough to name a target.
    let place = |typed: &String| match typed.contains('=') || typed.contains("://") {
        true => RestoredBackup::settings(typed).map(|settings| settings.place()),
        false => Ok(typed.clone()),
    };
    let named = target.map(place).transpose()?.map(|target| ("target".to_owned(), target));
    client.get("/v1/set-aside", paging.pairs().into_iter().chain(named).collect())
}

pub fn run(console: Console, client: &Client, command: AsideCommand) -> Result<Outcome> {
    let settle = |action: &str, choice: &AsideChoice, verb: &str| {
        let done: AsideOutcome = console.busy("working", || client.post(&format!("/v1/set-aside/{action}"), choice))?;
        console.result(&done, |done| render::settled(done, verb)).map(|_| done.outcome)
    };
    match command {
        AsideCommand::List { target, paging } => {
            console.result(&page(client, target.as_ref(), &paging)?, |page| render::page(page, render::set_aside))
        }
        AsideCommand::Export { target } => {
            let (mut paging, mut out) = (Paging { limit: 1000, cursor: None }, std::io::stdout().lock());
            loop {
                let page = page(client, target.as_ref(), &paging)?;
                let lines = page
                    .items
                    .iter()
                    .map(|change| Ok(serde_json::to_string(change)? + "\n"))
                    .collect::<Result<String>>()?;
                match out.write_all(lines.as_bytes()) {
                    Err(why) if why.kind() != std::io::ErrorKind::BrokenPipe => return Err(why.into()),
                    Ok(()) if page.next_cursor.is_some() => paging.cursor = page.next_cursor,
                    _ => return Ok(Outcome::Complete),
                }
            }
        }
        AsideCommand::Retry(choice) => settle("retry", &choice, "Applied"),
        AsideCommand::Discard(choice) => settle("discard", &choice, "Discarded"),
    }
}
