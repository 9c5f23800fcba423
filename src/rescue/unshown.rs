//! What the evidence cannot show. Any of it that concerns the selected work makes the outcome `partial`.

use std::collections::{BTreeMap, BTreeSet};

use roaring::RoaringTreemap;

use super::rows::{Change, Damage, Sameness, column_bit, stored};
use crate::model::name::shown;
use crate::model::{Catalog, Encoding, EventId, Image, Oid, TableDef, words};
use crate::select::Selected;

/// How many keys it keeps of each kind, and how many of those it lists.
const KEPT: usize = 10_000;
const LISTED: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lack {
    /// The row may have been deleted, or have another key.
    Whereabouts,
    /// The column may have been changed and changed back.
    Writes(i16),
}

/// Rows by the events that damaged them. One command can have damaged many.
#[derive(Default)]
struct Rows {
    events: RoaringTreemap,
    count: u64,
    keys: Vec<(EventId, String)>,
}

#[derive(Default)]
pub struct Unshown {
    rows: BTreeMap<(Oid, Lack), Rows>,
    /// Each counts if the selected work has changed its table.
    pub of_tables: BTreeSet<(Oid, String)>,
    pub general: Vec<String>,
    pub warnings: Vec<String>,
}

fn key(def: &TableDef, image: &Image, encoding: Encoding) -> String {
    let is_shown = |number: i16| def.key.as_ref().is_none_or(|key| key.columns.contains(&number));
    let values = stored(def).zip(image).filter(|(column, _)| is_shown(column.number)).take(8);
    let text = |value| encoding.text(value).map_or("NULL".into(), |text| words::cut(&text, 40));
    values.map(|(column, value)| format!("{}={}", shown(&column.name), text(value))).collect::<Vec<_>>().join(" ")
}

impl Rows {
    /// Words for those that these events damaged, if any, with up to so many of their keys.
    fn among(&self, ids: &RoaringTreemap, table: &str, most: usize) -> Option<String> {
        let keys: Vec<&str> =
            self.keys.iter().filter(|(event, _)| ids.contains(*event)).map(|(_, key)| &**key).collect();
        let count = if self.events.is_subset(ids) {
            self.count
        } else {
            self.events.intersection_len(ids).max(keys.len() as u64)
        };
        let listed = &keys[..keys.len().min(most)];
        let rest = Some(count - listed.len() as u64).filter(|rest| *rest > 0).map(|rest| format!(" and {rest} more"));
        (count > 0).then(|| {
            format!(
                "{} of {table} ({}{})",
                words::count(count, "damaged row"),
                listed.join("; "),
                rest.unwrap_or_default()
            )
        })
    }
}

impl Unshown {
    /// Takes note of a change that is not a part of the damage. `loss` is that of its table.
    pub fn later_change(&mut self, def: &TableDef, change: &Change, loss: Option<Damage>, encoding: Encoding) {
        let Some(before) = &change.before else { return };
        if matches!(change.sameness, Sameness::Unwritten | Sameness::Traced) {
            return;
        }
        let mut note = |lack: Lack, damage: Damage| {
            let rows = self.rows.entry((def.oid, lack)).or_default();
            rows.events.insert(damage.event);
            rows.count += 1;
            if rows.keys.len() < KEPT {
                rows.keys.push((damage.event, key(def, before, encoding)));
            }
        };
        let Some(after) = &change.after else {
            return change.damage.or(loss).into_iter().for_each(|own| note(Lack::Whereabouts, own));
        };
        for (_, column) in stored(def).enumerate().filter(|(at, _)| before[*at] == after[*at]) {
            let mut damages = change.damage.into_iter().chain(loss);
            let damage = damages.find(|damage| damage.columns & column_bit(column.number) != 0);
            damage.into_iter().for_each(|damage| note(Lack::Writes(column.number), damage));
        }
    }

    /// A row that restored rows of `child` refer to has been written, in an unknown way.
    pub fn stranger(&mut self, child: Oid, parent: &TableDef) {
        let table = parent.qualified();
        let text =
            format!("restored rows refer to rows of {table} that may have been replaced by others under their keys");
        self.of_tables.insert((child, text));
    }

    /// `is_settled` tells whether later writes to a column of a top table make no difference.
    pub fn concerning(
        &self,
        selected: &Selected,
        catalog: &Catalog,
        is_settled: &dyn Fn(Oid, i16) -> bool,
    ) -> Vec<String> {
        let mut found = self.general.clone();
        let is_changed = |table: Oid| {
            let in_commands = selected.commands.values().flat_map(|(.., tables)| tables);
            selected.tables.iter().chain(in_commands).any(|own| catalog.root(*own) == catalog.root(table))
        };
        found.extend(self.of_tables.iter().filter(|(table, _)| is_changed(*table)).map(|(_, text)| text.clone()));
        let ids = selected.changes.ids();
        // The columns that have the same rows in doubt, by the words for those.
        let mut columns: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for (&(table, lack), rows) in &self.rows {
            let Some(rows) = rows.among(&ids, &catalog.name(table), if lack == Lack::Whereabouts { LISTED } else { 5 })
            else {
                continue;
            };
            let Lack::Writes(number) = lack else {
                found.push(format!("no longer under its key, so either deleted or moved with its damage: {rows}"));
                continue;
            };
            let name = catalog.column_name(table, number);
            let in_root =
                catalog.now(catalog.root(table)).and_then(|def| Some((def.oid, def.column_named(&name)?.number)));
            let first = catalog.versions(table).iter().find(|version| version.def.column(number).is_some());
            let is_dropped = first.is_some_and(|version| ids.contains(version.since));
            if !is_dropped && !in_root.is_some_and(|(root, number)| is_settled(root, number)) {
                columns.entry(rows).or_default().push(shown(&name));
            }
        }
        for (rows, names) in columns {
            found.push(format!("{} may have been changed and changed back since, in {rows}", words::list(names)));
        }
        found
    }
}
