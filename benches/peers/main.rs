//! Runs walback beside its peers on real servers, checks the results, and prints the ratios.
//!
//! `cargo bench -- undo redo` runs only those parts. `ROUNDS` and `ROWS` make them shorter or longer.

#[path = "../../tests/support/mod.rs"]
mod support;

mod archive;
mod attribution;
mod capture;
mod ddl;
mod encryption;
mod export;
mod finding;
mod follower;
mod large;
mod measure;
mod overhead;
mod redo;
mod rescue;
mod small;
mod synchronous;
mod undo;

use std::process::ExitCode;

const PARTS: [(&str, fn()); 22] = [
    ("drain", capture::drain),
    ("latency", capture::latency),
    ("undo", undo::run),
    ("rebuild", undo::after_changes),
    ("plans", undo::two_at_once),
    ("small", small::among_others),
    ("restore", small::against_a_restore),
    ("redo", redo::run),
    ("rescue", rescue::run),
    ("export", export::run),
    ("overhead", overhead::pgbench),
    ("ddl", ddl::run),
    ("large", large::transaction),
    ("restart", large::restart),
    ("follower", follower::run),
    ("finding", finding::run),
    ("attribution", attribution::run),
    ("encryption", encryption::run),
    ("archive", archive::run),
    ("synchronous", synchronous::run),
    ("idle", overhead::idle),
    ("disk", measure::disk),
];

fn main() -> ExitCode {
    let asked: Vec<String> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    if let Some(unknown) = asked.iter().find(|word| PARTS.iter().all(|(name, _)| name != word)) {
        eprintln!("There is no part {unknown:?}. These exist: {}", PARTS.map(|(name, _)| name).join(", "));
        return ExitCode::from(2);
    }
    for (name, run) in PARTS.into_iter().filter(|(name, _)| asked.is_empty() || asked.iter().any(|word| word == name)) {
        println!("\n== {name}");
        run();
    }
    ExitCode::SUCCESS
}
