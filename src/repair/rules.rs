//! The standing rules of a database, as its operator wrote them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use toml::Spanned;
use utoipa::ToSchema;

use crate::error::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RuleKind {
    /// No undo takes back this table's rows.
    LeaveAlone,
    Delta,
    Merge,
    /// The column gets the present time in each row that an undo writes.
    Touch,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Rule {
    pub kind: RuleKind,
    /// A table, or `TABLE.COLUMN`.
    pub name: String,
    pub line: usize,
}

fn mistake(line: usize, detail: &str) -> Error {
    Error::usage(Code::BadRules, format!("the rules have a mistake in line {line}")).detail(detail).hint(
        "each of leave_alone, delta, merge and touch takes a list of names; correct the file, and give it to `walback rules set`",
    )
}

impl Rule {
    pub fn parse(toml: &str) -> Result<Vec<Self>> {
        let toml = toml.trim_start_matches('\u{feff}');
        let line = |offset: usize| toml.as_bytes()[..offset.min(toml.len())].split(|byte| *byte == b'\n').count();
        let lists: BTreeMap<RuleKind, Vec<Spanned<String>>> = toml::from_str(toml)
            .map_err(|why: toml::de::Error| mistake(line(why.span().map_or(0, |span| span.start)), why.message()))?;
        let each = lists.into_iter().flat_map(|(kind, names)| names.into_iter().map(move |name| (kind, name)));
        let rules: Vec<Self> =
            each.map(|(kind, name)| Self { kind, line: line(name.span().start), name: name.into_inner() }).collect();
        match rules.iter().find(|rule| rule.name.contains(char::REPLACEMENT_CHARACTER)) {
            Some(rule) => Err(rule.mistake("the name is not UTF-8").hint("save the file as UTF-8")),
            None => Ok(rules),
        }
    }

    pub fn mistake(&self, detail: &str) -> Error {
        mistake(self.line, detail)
    }

    pub fn describe(&self) -> String {
        let effect = match self.kind {
            RuleKind::LeaveAlone => "its rows are left alone",
            RuleKind::Delta => "later differences are kept",
            RuleKind::Merge => "later writes are merged",
            RuleKind::Touch => "gets the present time in each row that is written",
        };
        format!("{}: {effect}", self.name)
    }
}

#[test]
fn a_mistake_has_its_line() {
    for (text, line) in [("delta = [\"a.b\"]\nmerg = []", 2), ("\n\ntouch = [\n1]", 4), ("# c\r\ndelta = [a]", 2)] {
        assert!(Rule::parse(text).unwrap_err().problem.title.ends_with(&format!("line {line}")), "{text}");
    }
    let rules = Rule::parse("\u{feff}touch = [\n  'updated_at',\n]").unwrap();
    assert_eq!(rules, [Rule { kind: RuleKind::Touch, name: "updated_at".into(), line: 2 }]);
}
