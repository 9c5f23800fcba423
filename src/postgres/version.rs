//! The version of a PostgreSQL program, and the account that runs a server. The tests and benchmarks use this file too.

use std::path::Path;
use std::process::Command;

use nix::unistd::{User, geteuid};

pub fn major_version(program: &Path) -> Option<u32> {
    let printed = String::from_utf8(Command::new(program).arg("--version").output().ok()?.stdout).ok()?;
    printed.split(|c: char| !c.is_ascii_digit()).find(|part| !part.is_empty())?.parse().ok()
}

/// PostgreSQL refuses to run as root, which then lends it another account.
pub fn server_account() -> std::io::Result<Option<User>> {
    let account = || ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok().flatten());
    let missing = || std::io::Error::other("root needs a user named postgres or nobody");
    geteuid().is_root().then(|| account().ok_or_else(missing)).transpose()
}
