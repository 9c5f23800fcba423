//! The operator's map from the source's tables and columns to the target's, as it was written.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::{Code, Error, Result};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MapFile {
    /// By the source's table.
    #[serde(default)]
    pub tables: BTreeMap<String, TableMap>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TableMap {
    /// The target's table.
    pub to: Option<String>,
    /// From the source's columns to the target's.
    pub rename: BTreeMap<String, String>,
    /// From the target's columns to SQL over the source's.
    pub compute: BTreeMap<String, String>,
    /// The source's columns that the target does without.
    pub ignore: Vec<String>,
    /// A function `(op text, old jsonb, new jsonb)` in the target that takes each change instead.
    pub function: Option<String>,
}

pub fn bad_map(detail: impl Into<String>) -> Error {
    Error::usage(Code::BadMap, "the map cannot be used").detail(detail).hint("docs/redo.md gives its format")
}

impl MapFile {
    pub fn parse(toml: &str) -> Result<Self> {
        Self::from_fields(toml::from_str(toml).map_err(|why| bad_map(why.to_string()))?)
    }

    pub fn from_fields(mut fields: Value) -> Result<Self> {
        if fields.to_string().contains(char::REPLACEMENT_CHARACTER) {
            return Err(bad_map("a name or an expression in it is not UTF-8").hint("save the file as UTF-8"));
        }
        if let Some(Value::Object(tables)) = fields.get_mut("tables") {
            *tables = std::mem::take(tables).into_iter().flat_map(qualified_entries).collect();
        }
        serde_path_to_error::deserialize(fields).map_err(|why| bad_map(why.to_string()))
    }
}

/// TOML reads `[tables.public.account]` as an entry inside an entry.
fn qualified_entries((name, entry): (String, Value)) -> Vec<(String, Value)> {
    let is_table = |(key, inner): (&String, &Value)| {
        !["rename", "compute"].contains(&key.as_str())
            && inner.as_object().is_some_and(|settings| !settings.is_empty())
            && TableMap::deserialize(inner).is_ok()
    };
    match entry {
        Value::Object(tables) if tables.iter().any(is_table) => {
            tables.into_iter().map(|(table, entry)| (format!("{name}.{table}"), entry)).collect()
        }
        entry => vec![(name, entry)],
    }
}
