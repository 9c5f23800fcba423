//! The values of `--on-conflict`: a policy for all tables, and others for single ones.

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use utoipa::ToSchema;

use super::conflict::Policy;
use crate::error::{Code, Error, Result};
use crate::model::words;

/// A policy; or a list with at most one plain policy, and `TABLE=POLICY` for each table that has its own.
#[derive(Clone, Debug, PartialEq, Serialize, ToSchema)]
#[serde(untagged)]
pub enum OnConflict {
    All(Policy),
    Each(Vec<String>),
}

impl Default for OnConflict {
    fn default() -> Self {
        Self::All(Policy::Abort)
    }
}

fn split(typed: &str) -> Result<(Option<&str>, Policy)> {
    let (table, name) = typed.rsplit_once('=').map_or((None, typed), |(table, name)| (Some(table.trim()), name));
    let policy = Policy::all().iter().find(|policy| policy.name() == name.trim().to_lowercase().replace('_', "-"));
    let policy = policy.filter(|_| table != Some("")).ok_or_else(|| {
        Error::usage(Code::BadPolicy, format!("{typed:?} is not a conflict policy")).hint(format!(
            "write POLICY or TABLE=POLICY, with one of {}",
            words::list(Policy::all().iter().map(|policy| policy.name()))
        ))
    })?;
    Ok((table, *policy))
}

impl OnConflict {
    pub fn parse(typed: &[String]) -> Result<Self> {
        let parts = typed.iter().map(|text| split(text)).collect::<Result<Vec<_>>>()?;
        let mut plain = parts.iter().filter(|(table, _)| table.is_none()).map(|(_, policy)| *policy);
        let general = plain.next().unwrap_or_default();
        if plain.any(|other| other != general) {
            return Err(Error::usage(Code::BadPolicy, "there are two policies for all tables")
                .hint("give one, and TABLE=POLICY for each table that needs another"));
        }
        Ok(Self::of(general, parts.into_iter().filter_map(|(table, policy)| Some((table?, policy)))))
    }

    pub fn of<'a>(general: Policy, tables: impl IntoIterator<Item = (&'a str, Policy)>) -> Self {
        let mut each: Vec<String> = tables.into_iter().map(|(table, own)| format!("{table}={}", own.name())).collect();
        if each.is_empty() {
            return Self::All(general);
        } else if general != Policy::Abort {
            each.insert(0, general.name().into());
        }
        Self::Each(each)
    }

    pub fn has(&self, policy: Policy) -> bool {
        self.parts().iter().any(|(_, own)| *own == policy)
    }

    fn parts(&self) -> Vec<(Option<&str>, Policy)> {
        match self {
            Self::All(policy) => vec![(None, *policy)],
            Self::Each(typed) => typed.iter().filter_map(|text| split(text).ok()).collect(),
        }
    }

    pub fn general(&self) -> Policy {
        self.parts().into_iter().find(|(table, _)| table.is_none()).map_or(Policy::Abort, |(_, policy)| policy)
    }

    /// As they were typed. Of two for one table, the later holds.
    pub fn tables(&self) -> Vec<(&str, Policy)> {
        self.parts().into_iter().filter_map(|(table, policy)| Some((table?, policy))).collect()
    }
}

impl<'de> Deserialize<'de> for OnConflict {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let typed: Vec<String> = match Value::deserialize(from)? {
            Value::String(one) => vec![one],
            list => serde_json::from_value(list).map_err(de::Error::custom)?,
        };
        Self::parse(&typed).map_err(|error| de::Error::custom(format!("{}; {}", error.summary(), error.problem.hint)))
    }
}
