//! Keeps the standing rules in the data directory, as their operator wrote them.

use std::io::ErrorKind;

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::UndoService;
use crate::error::Result;
use crate::files::{read_text, write_atomically};
use crate::repair::Rule;
use crate::select::Rules;

const FILE: &str = "rules.toml";

#[derive(Serialize, Deserialize, ToSchema)]
pub struct StandingRules {
    /// In TOML.
    pub text: String,
    pub rules: Vec<Rule>,
}

impl UndoService {
    pub fn rules(&self) -> Result<StandingRules> {
        let text = match read_text(&self.dir.join(FILE)) {
            Err(why) if why.kind() == ErrorKind::NotFound => String::new(),
            read => read?,
        };
        Ok(StandingRules { rules: Rule::parse(&text)?, text })
    }

    /// Replaces them, unless they have a mistake.
    pub fn set_rules(&self, text: String, cancel: &CancellationToken) -> Result<StandingRules> {
        let rules = Rule::parse(&text)?;
        Rules::resolve(&self.source.sync(cancel)?, &rules)?;
        write_atomically(&self.dir.join(FILE), text.as_bytes())?;
        Ok(StandingRules { text, rules })
    }
}
