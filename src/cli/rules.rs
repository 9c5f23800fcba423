//! `rules`.

use std::path::PathBuf;

use clap::Subcommand;

use super::client::Client;
use super::console::Console;
use crate::error::{Code, Error, Result};
use crate::model::{Outcome, words};
use crate::undo::StandingRules;

#[derive(Subcommand)]
pub enum RulesCommand {
    /// Print them as they were set
    Show,
    /// Replace them with those of a TOML file; an empty one removes them
    Set { file: PathBuf },
}

pub fn run(console: Console, client: &Client, command: RulesCommand) -> Result<Outcome> {
    let RulesCommand::Set { file } = command else {
        return console.result(&client.get::<StandingRules>("/v1/rules", vec![])?, |own| match own.text.trim_end() {
            "" => "# There are no rules.".into(),
            text => text.replace('\r', ""),
        });
    };
    let text = crate::files::read_text(&file)
        .map_err(|why| Error::usage(Code::BadFile, "the file of rules cannot be read").detail(why.to_string()))?;
    console.result(&client.put::<StandingRules>("/v1/rules", &serde_json::json!({ "text": text }))?, |own| {
        let each: String = own.rules.iter().map(|rule| format!("\n  {}", rule.describe())).collect();
        format!("Every new plan of an undo applies {}.{each}", words::count(own.rules.len() as u64, "rule"))
    })
}
