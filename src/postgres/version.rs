//! The version of a PostgreSQL program. The tests and benchmarks use this file too.

use std::path::Path;
use std::process::Command;

pub fn major_version(program: &Path) -> Option<u32> {
    let printed = String::from_utf8(Command::new(program).arg("--version").output().ok()?.stdout).ok()?;
    printed.split(|c: char| !c.is_ascii_digit()).find(|part| !part.is_empty())?.parse().ok()
}
