//! How to reach the databases that requests name.
//!
//! A password that came with a request stays in memory. Only a follower and a running job have it in a file, since they
//! must go on after a restart.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use crate::apply::RestoredBackup;
use crate::error::{Code, Error, Result};
use crate::model::connection_string::without_password;
use crate::model::words;
use crate::postgres::Settings;

pub struct Targets {
    named: BTreeMap<String, String>,
    /// The connection strings that have a password, by the id of their plan or target.
    passwords: Mutex<BTreeMap<String, String>>,
}

/// The name of a point, a follower or a target becomes part of a path and of commands that we suggest.
pub fn check_name(noun: &str, name: &str) -> Result<()> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if is_plain && name.len() <= 50 && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name != "now" {
        return Ok(());
    }
    Err(Error::usage(Code::BadName, format!("that cannot be the name of a {noun}"))
        .hint("use up to 50 letters, digits, dots, dashes and underscores, beginning with a letter or a digit; `now` is taken"))
}

impl Targets {
    pub fn new(named: BTreeMap<String, String>) -> Self {
        Self { named, passwords: Mutex::default() }
    }

    fn passwords(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.passwords.lock().expect("a request panicked")
    }

    /// Returns what may be stored in place of the text.
    pub fn hold_password(&self, id: &str, typed: &str) -> Result<String> {
        let Some(bare) = without_password(typed)? else { return Ok(typed.to_owned()) };
        self.passwords().insert(id.to_owned(), typed.to_owned());
        Ok(bare)
    }

    pub fn held(&self, id: &str) -> Option<String> {
        self.passwords().get(id).cloned()
    }

    /// After a restart it has only what was stored.
    pub fn with_password(&self, id: &str, stored: &str) -> String {
        let held =
            self.held(id).filter(|held| without_password(held).is_ok_and(|bare| bare.as_deref() == Some(stored)));
        held.unwrap_or_else(|| stored.to_owned())
    }

    /// The connection string that a name stands for, or else the text itself.
    pub fn url<'a>(&'a self, typed: &'a str) -> Result<&'a str> {
        if typed.contains(['=', ':']) {
            return Ok(typed);
        }
        self.named.get(typed).map(String::as_str).ok_or_else(|| {
            let otherwise = "give a connection string, or a name that `serve` got with --named-target NAME=URL";
            Error::usage(Code::UnknownTarget, "there is no target of that name").hint(words::suggest(
                typed,
                self.named.keys().map(String::as_str),
                otherwise,
            ))
        })
    }

    pub fn settings(&self, typed: &str) -> Result<Settings> {
        RestoredBackup::settings(self.url(typed)?)
    }

    /// For people, without the password.
    pub fn place(&self, typed: &str) -> Result<String> {
        Ok(self.settings(typed)?.place())
    }
}
