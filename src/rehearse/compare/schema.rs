//! The fingerprint of the schema.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use crate::error::Result;
use crate::model::sql::{Sql, sql};
use crate::model::words;
use crate::postgres::Session;
use crate::rehearse::documents::{Finding, FindingKind};

const SHOWN_CHARS: usize = 100;

struct Entry {
    /// The table that it belongs to, or is.
    home: Option<String>,
    facts: Map<String, Value>,
}

pub struct Schema {
    objects: BTreeMap<String, Entry>,
    /// Each sequence's next value, negated if it counts down.
    positions: BTreeMap<String, i128>,
}

/// An expression that is printed and read again is not always printed the same: the cast of `varchar IN (…)` moves
/// from the array to its elements, and a constant in a later branch of a UNION gains a name.
fn steady(text: &str) -> String {
    let text = text.replace("::character varying]::text[]", "::character varying]");
    text.replace("::character varying::text", "::character varying").replace("::text AS text", "::text")
}

fn contrast(before: Option<&Value>, now: Option<&Value>) -> String {
    let text = |value: Option<&Value>| match value {
        None => "none".to_owned(),
        Some(Value::String(text)) => text.split_whitespace().collect::<Vec<_>>().join(" "),
        Some(other) => other.to_string(),
    };
    let before = text(before);
    let now = text(now);
    let common = before.chars().zip(now.chars()).take_while(|(a, b)| a == b).count();
    let skipped = if common > SHOWN_CHARS / 2 { common - SHOWN_CHARS / 4 } else { 0 };
    let [before, now] = [before, now].map(|text| {
        let rest: String = text.chars().skip(skipped).collect();
        format!("{}{}", if skipped > 0 { "…" } else { "" }, words::cut(&rest, SHOWN_CHARS))
    });
    format!("was {before} and is now {now}")
}

impl Schema {
    pub fn read(session: &Session) -> Result<Self> {
        let mut sql = Sql::from(include_str!("../../../sql/fingerprint.sql"));
        if session.value("select current_setting('server_version_num')::int >= 150000", &[])? {
            sql = sql.replace("/*qual*/null::pg_node_tree", "r.prqual");
        }
        let mut objects = BTreeMap::new();
        for row in session.query(&sql, &[])? {
            objects.insert(row.get(0), Entry { home: row.get(1), facts: serde_json::from_str(&steady(row.get(2)))? });
        }
        let mut positions = BTreeMap::new();
        let sequences = "select seqrelid::regclass::text, seqincrement from pg_sequence
                         join pg_class on oid = seqrelid where relpersistence <> 't' and not seqcycle";
        for sequence in session.query(sequences, &[])? {
            let (name, step): (Sql, i64) = (sequence.get(0), sequence.get(1));
            let state = session.row(sql!("select last_value, is_called from {name}", name), &[])?;
            let next = i128::from(state.get::<_, i64>(0)) + if state.get(1) { step.into() } else { 0 };
            positions.insert(format!("sequence {name}"), next * i128::from(step.signum()));
        }
        Ok(Self { objects, positions })
    }

    /// Each object with its properties.
    #[cfg(feature = "testcontainers")]
    pub fn entries(self) -> impl Iterator<Item = (String, String)> {
        self.objects.into_iter().map(|(name, entry)| (name, Value::Object(entry.facts).to_string()))
    }

    /// The sequences that are further on in `now`, each with by how much.
    pub fn advances<'a>(&'a self, now: &'a Self) -> impl Iterator<Item = (&'a String, i128)> {
        self.positions
            .iter()
            .filter_map(|(name, was)| Some((name, now.positions.get(name)? - was)))
            .filter(|(_, by)| *by > 0)
    }

    /// The values that were drawn between two fingerprints must not be drawn again.
    pub fn expect_drawn(&mut self, before: &Self, after: &Self) {
        for (name, _) in before.advances(after) {
            self.positions.entry(name.clone()).and_modify(|own| *own = after.positions[name].max(*own));
        }
    }

    /// Leaves out all that belongs to the `ignored` tables, and the parts of a table that is itself missing or extra.
    pub fn differences(&self, now: &Self, ignored: &BTreeSet<String>) -> Vec<Finding> {
        let homes =
            |schema: &Self| schema.objects.values().filter_map(|entry| entry.home.clone()).collect::<BTreeSet<_>>();
        let unpaired = &homes(self) ^ &homes(now);
        let mut findings = Vec::new();
        for name in self.objects.keys().chain(now.objects.keys()).collect::<BTreeSet<_>>() {
            let before = self.objects.get(name);
            let after = now.objects.get(name);
            let home = before.or(after).and_then(|entry| entry.home.as_ref());
            if home.is_some_and(|home| ignored.contains(home) || unpaired.contains(home) && !is_itself(name, home)) {
                continue;
            }
            let mut found = |kind, detail| {
                findings.push(Finding { kind, object: name.clone(), detail, count: None, keys: Vec::new() })
            };
            let (Some(before), Some(after)) = (before, after) else {
                match before {
                    Some(_) => found(FindingKind::Missing, "it is missing".into()),
                    None => found(FindingKind::Extra, "it was not there before".into()),
                }
                continue;
            };
            for fact in before.facts.keys().chain(after.facts.keys()).collect::<BTreeSet<_>>() {
                let was = before.facts.get(fact);
                let is = after.facts.get(fact);
                if was != is {
                    found(FindingKind::Changed, format!("{fact} {}", contrast(was, is)));
                }
            }
            if let Some((was, is)) = self.positions.get(name).zip(now.positions.get(name)).filter(|(was, is)| is < was)
            {
                found(FindingKind::SequenceBehind, format!("it went back by {}, so it would repeat values", was - is));
            }
        }
        findings
    }
}

fn is_itself(name: &str, home: &str) -> bool {
    let kinds = ["table ", "view ", "materialized view ", "foreign table ", "sequence "];
    name.strip_suffix(home).is_some_and(|kind| kinds.contains(&kind))
}
