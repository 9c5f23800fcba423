//! Keeps ALWAYS and REPLICA triggers and rules from firing for work whose effects are in the journal already.
//!
//! No setting stops them, so the repair's own transaction disables each and enables it again. Nobody else sees that.

use super::metadata::ReplicaTrigger;
use super::stage::Table;
use crate::model::sql::{Joined, Sql, literal, sql};

/// By its OID, since the repair may have renamed or dropped it.
fn switch(trigger: &ReplicaTrigger, verb: &'static str) -> Sql {
    let (noun, names) = match trigger.is_rule {
        true => ("rule", "ev_class::regclass, rulename) from pg_rewrite"),
        false => ("trigger", "tgrelid::regclass, tgname) from pg_trigger"),
    };
    sql!(
        "execute coalesce((select format('alter table only %s {verb} {noun} %I', {names} where oid = {}), '');",
        trigger.oid,
        verb,
        noun,
        names
    )
}

impl Table {
    /// Keeps those from firing whose work the journal holds.
    pub fn silencing(mut self, is_journaled: impl Fn(&str) -> bool) -> Self {
        let all = self.metadata.triggers.iter();
        self.silenced = all.filter(|own| !own.is_repack && is_journaled(&own.name)).cloned().collect();
        self
    }

    /// The names of those that fire even so.
    pub fn firing(&self) -> Vec<&str> {
        let firing = self.metadata.triggers.iter().filter(|own| !self.silenced.contains(own));
        let mut names: Vec<&str> = firing.map(|own| own.name.as_str()).collect();
        names.dedup();
        names
    }

    /// The statements for before and after the writes.
    pub(super) fn silence_sql(&self) -> Option<(Sql, Sql)> {
        let block = |verb: fn(&ReplicaTrigger) -> &'static str| {
            let statements = self.silenced.iter().map(|own| switch(own, verb(own))).joined("\n");
            sql!("do {}", literal(&sql!("begin {statements} end", statements)))
        };
        let enable = |own: &ReplicaTrigger| if own.is_always { "enable always" } else { "enable replica" };
        (!self.silenced.is_empty()).then(|| (block(|_| "disable"), block(enable)))
    }
}
