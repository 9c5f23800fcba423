//! Runs the real commands, and shows them with what they print.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Code, Error, Result};
use crate::model::keywords::shell_word;

pub struct Story<'a> {
    pub data_dir: PathBuf,
    pub bin: PathBuf,
    pub tell: &'a dyn Fn(&str),
}

pub fn failed(what: impl Into<String>) -> Error {
    Error::failed(Code::DemoFailed, what)
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) -> Result<()> {
    let started = Instant::now();
    while !condition() {
        if started.elapsed() > Duration::from_secs(60) {
            return Err(failed(format!("the demo waited in vain for {what}")));
        }
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

impl Story<'_> {
    /// This program, deaf to variables that may point at a real database or appliance.
    pub fn walback(&self, words: &[&str]) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        for (name, _) in std::env::vars_os()
            .filter(|(name, _)| ["WALBACK_", "PG"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)))
        {
            command.env_remove(name);
        }
        command.args(words).env("WALBACK_DATA_DIR", &self.data_dir).env("PG_BIN", &self.bin).stdin(Stdio::null());
        Ok(command)
    }

    pub fn show(&self, comment: &str, words: &[&str]) -> Result<()> {
        (self.tell)(&format!(
            "\n# {comment}\n$ walback {}",
            words.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
        ));
        let output = self.walback(words)?.output()?;
        (self.tell)(String::from_utf8_lossy(&output.stdout).trim_start());
        // A rescue says what its evidence cannot show.
        if output.status.success() || words[0] == "rescue" && output.status.code() == Some(4) {
            Ok(())
        } else {
            Err(failed(format!("walback {} failed", words[0])).detail(String::from_utf8_lossy(&output.stderr)))
        }
    }
}
