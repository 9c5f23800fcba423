//! Standard output, standard error and the question before a change.

use std::io::{Write, stderr, stdout};

use serde::Serialize;
use serde_json::{Value, json};

use crate::error::{Code, Error, Kind, Problem, Result};
use crate::model::Outcome;

#[derive(Clone, Copy)]
pub struct Console {
    pub json: bool,
}

/// Names and values come from the database, and must not be able to drive the terminal.
fn harmless(text: &str) -> String {
    let escape = |c: char| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.to_string() };
    text.trim_end().chars().map(escape).collect()
}

// A reader that has gone away, as `head` does, is no failure of ours.
fn print(mut to: impl Write, text: &str) {
    if !text.is_empty() {
        _ = writeln!(to, "{text}");
    }
}

impl Console {
    /// The command's result: the document, or its text.
    pub fn result<T: Serialize>(self, document: &T, text: impl FnOnce(&T) -> String) -> Result<Outcome> {
        if !self.json {
            print(stdout(), &harmless(&text(document)));
            return Ok(Outcome::Complete);
        }
        let mut document = serde_json::to_value(document)?;
        if let Value::Object(fields) = &mut document {
            fields.entry("outcome").or_insert(json!(Outcome::Complete));
        }
        print(stdout(), &format!("{document:#}"));
        Ok(Outcome::Complete)
    }

    /// Anything beside the result.
    pub fn note(self, text: &str) {
        print(stderr(), &harmless(text));
    }

    /// Part of the story for a person, which gives way to the document under `--json`.
    pub fn tell(self, text: &str) {
        if self.json { self.note(text) } else { print(stdout(), &harmless(text)) }
    }

    pub fn problem(self, problem: &Problem) {
        self.note(&format!("error: {problem}"));
    }

    pub fn failure(self, error: &Error) {
        self.problem(&error.problem);
        if self.json {
            let outcome = if error.kind == Kind::Refused { Outcome::Refused } else { Outcome::Failed };
            print(stdout(), &format!("{:#}", json!({ "outcome": outcome, "error": error.problem })));
        }
    }

    /// Shows that something is going on while `work` runs.
    pub fn busy<T>(self, what: &'static str, work: impl FnOnce() -> T) -> T {
        let spinner = indicatif::ProgressBar::new_spinner().with_message(what);
        spinner.enable_steady_tick(std::time::Duration::from_millis(100));
        let done = work();
        spinner.finish_and_clear();
        done
    }

    pub fn confirm(self, question: &str) -> Result<()> {
        _ = write!(stderr(), "{} [y/N] ", harmless(question));
        let mut answer = String::new();
        if std::io::stdin().read_line(&mut answer)? == 0 {
            _ = writeln!(stderr());
            return Err(Error::usage(Code::NotConfirmed, "nobody answered, so nothing was changed")
                .hint("add --yes to go ahead without the question"));
        }
        match answer.trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err(Error::refused(Code::NotConfirmed, "nothing was changed")),
        }
    }
}
