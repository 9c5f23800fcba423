//! The kinds of doubt, each named once, and the later work behind each.

use std::collections::BTreeMap;

use crate::model::{SentRow, Xid, words};

const XIDS_KEPT: usize = 100;
const KEYS_KEPT: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum DoubtKind {
    OtherUnit,
    ReferenceMoved,
    NameTraded,
    TookDefault,
    TriggerDiffered,
    DerivedValue,
    Copied,
    Purged,
    LostCollision,
    CellChanged,
    ValueConfirmed,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Doubt {
    pub kind: DoubtKind,
    /// Such as `column public.orders.note`.
    pub object: String,
    /// Follows the object in a sentence.
    pub problem: String,
}

#[derive(Clone, Debug, Default)]
pub struct Evidence {
    rows: u64,
    /// The first few later transactions.
    pub xids: Vec<Xid>,
    keys: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Findings(pub BTreeMap<Doubt, Evidence>);

impl Doubt {
    pub fn new(kind: DoubtKind, object: String, problem: impl Into<String>) -> Self {
        Self { kind, object, problem: problem.into() }
    }

    /// The problem, with the rows that show it.
    pub fn shown_by(&self, evidence: &Evidence) -> String {
        let changes = words::count(evidence.rows, "row change");
        match (evidence.rows, &evidence.keys[..]) {
            (0, _) => self.problem.clone(),
            (_, []) => format!("{} ({changes})", self.problem),
            (_, keys) => format!("{} ({changes}, such as {})", self.problem, keys.join("; ")),
        }
    }
}

impl Findings {
    pub fn add(&mut self, doubt: &Doubt, xid: Xid, row: Option<&SentRow>) {
        if !self.0.contains_key(doubt) {
            self.0.insert(doubt.clone(), Evidence::default());
        }
        let evidence = self.0.get_mut(doubt).expect("just made");
        evidence.rows += u64::from(row.is_some());
        if evidence.xids.len() < XIDS_KEPT && evidence.xids.last() != Some(&xid) {
            evidence.xids.push(xid);
        }
        if let Some(row) = row.filter(|_| evidence.keys.len() < KEYS_KEPT) {
            let key = words::cut(&row.key_in_words(), 60);
            evidence.keys.extend((!key.is_empty() && !evidence.keys.contains(&key)).then_some(key));
        }
    }
}
