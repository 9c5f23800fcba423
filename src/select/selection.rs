//! A selection as the operator wrote it. The same fields serve as flags, query parameters and JSON.

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value};
use utoipa::{IntoParams, ToSchema};

use crate::error::{Code, Error, Result};
use crate::model::keywords;
use crate::model::time::{self, ReadTime};

macro_rules! selection {
    ($($(#[$attribute:meta])* $field:ident: $value:literal,)*) => {
        /// Different fields intersect; the values of one field are a union. Ranges are inclusive and go by commit.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema, IntoParams, clap::Args)]
        #[serde(default, deny_unknown_fields)]
        #[into_params(parameter_in = Query)]
        #[command(next_help_heading = "Selection", about = None, long_about = None)]
        pub struct Selection {$(
            $(#[$attribute])*
            #[arg(long, value_name = $value)]
            #[serde(deserialize_with = "at_least_one", skip_serializing_if = "Vec::is_empty")]
            pub $field: Vec<String>,
        )*
            /// With a migration, also take the transactions that may or may not be a part of it, such as a backfill's
            #[arg(long)]
            #[serde(deserialize_with = "switch", skip_serializing_if = "std::ops::Not::not")]
            pub include_unclear: bool,
        }
    };
}

selection! {
    /// Committed at or after this time: a timestamp, 14:02, 'yesterday 2pm' or '15m ago'
    since: "TIME",
    /// Committed at or before this time; 14:02 takes in that whole minute
    until: "TIME",
    /// Committed at or after this LSN
    from_lsn: "LSN",
    /// Committed at or before this LSN
    to_lsn: "LSN",
    /// This transaction, by its 32- or 64-bit id
    #[arg(num_args = 1.., value_parser = not_a_password)]
    xid: "XID",
    /// This transaction and those that committed after it
    from_xid: "XID",
    /// This transaction and those that committed before it
    to_xid: "XID",
    /// Changes to this table and its partitions; * and ? are wildcards
    #[arg(num_args = 1.., value_parser = not_a_password)]
    table: "TABLE",
    /// Only this column of the updates that changed it: COLUMN or TABLE.COLUMN
    #[arg(num_args = 1.., value_parser = not_a_password)]
    column: "COLUMN",
    /// insert, update, delete, truncate or ddl
    #[arg(num_args = 1.., value_parser = not_a_password)]
    op: "OP",
    /// Changes whose before or after image satisfies this SQL condition; it may name old.COLUMN and new.COLUMN
    r#where: "SQL",
    /// Transactions of this role; row changes need `init --attribution`
    user: "ROLE",
    /// Transactions with this application_name; * and ? are wildcards. Row changes need `init --attribution`
    app: "NAME",
    /// Transactions applied under this replication origin; 'none' for those without one
    origin: "NAME",
    /// Transactions that ran select walback.label('NAME')
    label: "NAME",
    /// The transactions of this migration, by its name in its tool's version table, or 'last'
    migration: "NAME",
    /// The migrations that one run of the tool applied: 'last', an id from `walback migrations`, or one of them
    deploy: "ID",
    /// Every migration after this one
    back_to: "MIGRATION",
    /// The cells to which later writes gave back a bad value that this job's undo took out
    relapses: "JOB",
}

/// A list would swallow a connection string that lacks its flag, and an error would then print it.
pub fn not_a_password(word: &str) -> Result<String, &'static str> {
    if keywords::holds_password(word) { Err("it is a connection string") } else { Ok(word.to_owned()) }
}

/// Takes `"a"` for `["a"]`, and a number for its digits.
pub fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    let text = |value| match value {
        Value::String(text) => Ok(text),
        Value::Number(number) if number.is_u64() => Ok(number.to_string()),
        other => Err(de::Error::custom(format!("expected a string, not {other}"))),
    };
    match Value::deserialize(from)? {
        Value::Array(values) => values.into_iter().map(text).collect(),
        value => Ok(vec![text(value)?]),
    }
}

/// A script's empty list of ids must not widen its selection to everything else.
fn at_least_one<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    Some(one_or_many(from)?).filter(|values| !values.is_empty()).ok_or_else(|| de::Error::custom("the list is empty"))
}

/// Takes a boolean, or the text of a query or a group.
fn switch<'de, D: Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    match Value::deserialize(from)? {
        Value::Bool(is_on) => Ok(is_on),
        other => match one_or_many(other).map_err(de::Error::custom)?.concat().as_str() {
            "true" => Ok(true),
            "false" => Ok(false),
            _ => Err(de::Error::custom("expected true or false")),
        },
    }
}

impl Selection {
    pub fn names_migrations(&self) -> bool {
        !self.migration.is_empty() || !self.deploy.is_empty() || !self.back_to.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn from_pairs(pairs: impl IntoIterator<Item = (String, String)>) -> Result<Self> {
        let mut fields = Map::new();
        for (key, value) in pairs {
            let values = fields.entry(key.trim_start_matches('-').replace('-', "_")).or_insert(Value::Array(vec![]));
            values.as_array_mut().expect("just made").push(value.into());
        }
        serde_json::from_value(fields.into()).map_err(|why| {
            Error::usage(Code::UnknownField, "the selection has an unknown field")
                .detail(why.to_string())
                .hint("correct its name")
        })
    }

    pub fn to_pairs(&self) -> Vec<(String, String)> {
        let fields: Map<_, _> = serde_json::to_value(self).and_then(serde_json::from_value).expect("it is an object");
        let pairs = fields.into_iter().flat_map(|(key, values)| {
            let values: Vec<String> =
                serde_json::from_value(values.clone()).unwrap_or_else(|_| vec![values.to_string()]);
            values.into_iter().map(move |value| (key.clone(), value))
        });
        pairs.collect()
    }

    pub fn to_group(&self) -> String {
        self.to_pairs().iter().map(|(key, value)| keywords::format(key, value)).collect::<Vec<_>>().join(" ")
    }

    /// Reads an `--except` group.
    pub fn from_group(text: &str) -> Result<Self> {
        let pairs =
            keywords::parse_group(text).and_then(|pairs| if pairs.is_empty() { Err("it is empty") } else { Ok(pairs) });
        Self::from_pairs(pairs.map_err(|why| {
            Error::usage(Code::BadGroup, format!("{text:?} is not a group"))
                .detail(why)
                .hint("write it like \"table=doc where='tenant = 7'\"")
        })?)
    }

    /// Replaces each time with the instant that it stands for, so that the selection means the same tomorrow.
    pub fn pin_times(&mut self, read: ReadTime) -> Result<()> {
        for since in &mut self.since {
            *since = time::format(read(since)?.first);
        }
        for until in &mut self.until {
            *until = time::format(read(until)?.last);
        }
        Ok(())
    }
}
