//! The standing rules, with their names resolved.

use std::collections::BTreeSet;

use super::migrations::version_tables;
use super::names::resolve_tables;
use crate::error::Result;
use crate::journal::View;
use crate::model::name::ColumnPattern;
use crate::model::{Catalog, ChangeSet, ColumnDef, Oid, TableDef, words};
use crate::repair::{Rule, RuleKind, supports_delta, supports_merge};

/// Each column by its top table and its number there.
#[derive(Clone, Default)]
pub struct Rules {
    pub left_alone: BTreeSet<Oid>,
    pub deltas: BTreeSet<(Oid, i16)>,
    pub merges: BTreeSet<(Oid, i16)>,
    pub touched: BTreeSet<(Oid, i16)>,
}

/// Why a rule cannot hold for a column.
fn misfit(kind: RuleKind, table: &TableDef, column: &ColumnDef) -> Option<String> {
    let identifies = table.key.as_ref().is_some_and(|key| key.columns.contains(&column.number))
        || table.partition_columns.contains(&column.name);
    let (fits, needed) = match kind {
        RuleKind::Delta => (supports_delta(column.form.base), "an integer, numeric or money column"),
        RuleKind::Merge => (supports_merge(column), "a jsonb or array column"),
        _ => ([1082, 1114, 1184].contains(&column.form.base) && !identifies, "a timestamp or date outside the keys"),
    };
    let is = if column.generated { "generated" } else { column.type_name.as_str() };
    (!fits || column.generated).then(|| format!("{}.{} is {is}, and not {needed}", table.qualified(), column.name))
}

/// A column keeps its rule when it is renamed or converted, since that may be the very work to undo.
pub fn ruled_columns(catalog: &Catalog, kind: RuleKind, typed: &str) -> Result<BTreeSet<(Oid, i16)>, String> {
    let pattern = ColumnPattern::parse(typed).map_err(|error| error.summary())?;
    let tops = || catalog.all().flatten().map(|version| &*version.def).filter(|table| table.root == table.oid);
    let named: Vec<_> = tops().filter_map(|table| Some((table, pattern.find(table)?))).collect();
    let fitting = named.iter().filter(|(table, column)| misfit(kind, table, column).is_none());
    let found: BTreeSet<_> = fitting.map(|(table, column)| (table.oid, column.number)).collect();
    match named.last().and_then(|(table, column)| misfit(kind, table, column)) {
        _ if !found.is_empty() => Ok(found),
        Some(why) => Err(why),
        None => {
            let known = tops().flat_map(|table| &table.columns).map(|column| column.name.as_str());
            Err(format!("there is no column {typed}; {}", words::suggest(typed, known, "write TABLE.COLUMN")))
        }
    }
}

impl Rules {
    /// Stops leaving alone the tables that these changes made in the place of an older one, and returns them. Their
    /// rows are copies of those that come back.
    pub fn release_rebuilt(&mut self, catalog: &Catalog, changes: &ChangeSet) -> Vec<Oid> {
        let names = |table: Oid| catalog.versions(catalog.root(table)).iter().map(|own| own.def.qualified());
        let is_made = |table: &Oid| catalog.versions(*table).first().is_some_and(|first| changes.has(first.since));
        let (made, older): (Vec<Oid>, Vec<Oid>) = self.left_alone.iter().partition(|table| is_made(table));
        if made.is_empty() {
            return made;
        }
        let before = changes.ids().min().unwrap_or(0).saturating_sub(1);
        let is_there = |table: &Oid| catalog.def_at(*table, before).is_some();
        let taken: BTreeSet<String> = older.into_iter().filter(is_there).flat_map(names).collect();
        let is_rebuilt = |table: &Oid| is_made(&catalog.root(*table)) && names(*table).any(|own| taken.contains(&own));
        let rebuilt: Vec<Oid> = made.into_iter().filter(is_rebuilt).collect();
        self.left_alone.retain(|table| !rebuilt.contains(table));
        rebuilt
    }

    pub fn resolve(view: &View, rules: &[Rule]) -> Result<Self> {
        let catalog = view.catalog();
        let versions = if rules.is_empty() { BTreeSet::new() } else { version_tables(view) };
        let mut resolved = Self::default();
        for rule in rules {
            let columns = match rule.kind {
                RuleKind::Delta => &mut resolved.deltas,
                RuleKind::Merge => &mut resolved.merges,
                RuleKind::Touch => &mut resolved.touched,
                RuleKind::LeaveAlone => {
                    let tables = resolve_tables(catalog, &rule.name)
                        .map_err(|error| rule.mistake(&format!("{}; {}", error.summary(), error.problem.hint)))?;
                    // The schema goes back whatever a wildcard says, and its version must go with it.
                    resolved.left_alone.extend(tables.into_iter().filter(|table| !versions.contains(table)));
                    continue;
                }
            };
            columns.extend(ruled_columns(catalog, rule.kind, &rule.name).map_err(|why| rule.mistake(&why))?);
        }
        Ok(resolved)
    }
}
