//! Runs the operator's commands against the rehearsed database.

use std::ffi::OsString;
use std::io::{IsTerminal, stderr, stdin};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio_util::sync::CancellationToken;

use crate::error::{Code, Error, Result};
use crate::postgres::Settings;

/// How long an interrupted command may take to end by itself.
const GRACE: Duration = Duration::from_secs(5);

/// Whether a URL, in the dialect of any driver, has this host, port and database.
pub fn leads_to(url: &str, source: &Settings) -> bool {
    let rest = url.split_once("://").map(|(_, rest)| rest.split_once('?').map_or(rest, |(place, _)| place));
    let is_local = |host: &str| host.starts_with('/') || ["localhost", "127.0.0.1", "::1"].contains(&host);
    Settings::resolve(&rest.map_or(url.to_owned(), |rest| format!("postgres://{rest}"))).is_ok_and(|named| {
        let one = &named.endpoints[0];
        let other = &source.endpoints[0];
        (&named.database, one.port) == (&source.database, other.port)
            && (one.host == other.host || is_local(&one.host) && is_local(&other.host))
    })
}

pub fn shell(script: &str) -> Vec<OsString> {
    ["sh", "-c", script].map(OsString::from).into()
}

/// A variable without a value is removed. The command's output goes to standard error, and no error quotes its
/// arguments, which may hold a password.
pub fn run(
    words: &[OsString],
    variables: &[(&str, Option<String>)],
    (code, what): (Code, &str),
    cancel: &CancellationToken,
) -> Result<()> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdout(stderr());
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    // A group can be stopped whole, but could not read the terminal, whose Ctrl-C reaches all of it anyway.
    let grouped = !stdin().is_terminal();
    if grouped {
        command.process_group(0);
    }
    let mut child = command.spawn().map_err(|why| {
        Error::failed(code, format!("{what} cannot be started"))
            .detail(why.to_string())
            .hint("name the program and its arguments as separate words, or use sh -c '…'")
    })?;
    let processes = Pid::from_raw(if grouped { -(child.id() as i32) } else { child.id() as i32 });
    let mut asked: Option<Instant> = None;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        } else if cancel.is_cancelled() && asked.is_none_or(|at| at.elapsed() > GRACE) {
            _ = kill(processes, if asked.is_none() { Signal::SIGTERM } else { Signal::SIGKILL });
            asked = Some(Instant::now());
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    match status.success() {
        _ if cancel.is_cancelled() => Err(Error::cancelled()),
        true => Ok(()),
        false => {
            Err(Error::failed(code, format!("{what} failed")).detail(status.to_string()).hint("see its output above"))
        }
    }
}
