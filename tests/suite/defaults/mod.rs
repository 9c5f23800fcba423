//! With no option given, nothing is wrong, lost or leaked.

mod leaks;
mod meant;
mod missing;
mod rights;
mod typed;

use std::io::Write;
use std::process::Stdio;

use crate::support::{Ran, Walback};

const ACCOUNTS: &str = "create table account (id int primary key, email text, balance int);
                        insert into account values (1, 'a', 100), (2, 'b', 100);";

/// Runs a command whose question gets this answer.
fn answering(walback: &Walback, words: &[&str], answer: &str) -> Ran {
    let mut input = tempfile::NamedTempFile::new().unwrap();
    writeln!(input, "{answer}").unwrap();
    Ran::of(walback.command(words).env("TZ", "UTC").stdin(Stdio::from(input.reopen().unwrap())))
}
