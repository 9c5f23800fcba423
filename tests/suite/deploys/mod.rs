//! Rolling back a deploy: choosing its migrations, keeping what was written since, and what comes after the undo.

mod chains;
mod choosing;
mod django;
mod later_writes;
mod past;
mod relapses;
mod rules;
mod tools;

use crate::support::{Ran, Walback};

/// Runs the command that a refusal ends with in a shell, and answers yes.
#[track_caller]
fn paste(walback: &Walback, refusal: &Ran) -> Ran {
    let offered = refusal.stderr.lines().last().unwrap().trim();
    let flags = offered.strip_prefix("walback undo").unwrap_or_else(|| panic!("no command ends {}", refusal.stderr));
    let program = walback.command(&[]);
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &format!("yes | \"$0\" undo {flags}")]).arg(program.get_program());
    Ran::of(shell.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?)))))
}
