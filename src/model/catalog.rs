//! Table definitions, and the definition of every table at every point of the journal.

use super::sql::{Sql, quote, sql};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::name::{Pattern, qualified};
use super::{
    ColumnRule, Encoding, EventId, ExcludedColumns, Lsn, ObjectId, Objects, Oid, Retyping, SchemaChange,
    SessionSettings, Xid,
};

/// What `walback.describe` says of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TableDef {
    pub oid: Oid,
    pub schema: String,
    pub name: String,
    pub partitioned: bool,
    /// The top of its partition tree, or the table itself.
    pub root: Oid,
    /// Parents by partitioning or inheritance.
    pub parents: Vec<Oid>,
    pub partition_columns: Vec<String>,
    pub columns: Vec<ColumnDef>,
    pub key: Option<KeyDef>,
    pub cascades: Vec<Cascade>,
    /// The OID of its entry in our publication while it is protected. A new one means that there was a break.
    pub membership: Option<Oid>,
    /// Why it is not, or must no longer be, protected.
    pub obstacle: Option<String>,
    /// It is in our publication, whether or not that protects it.
    #[serde(default)]
    pub listed: bool,
    /// That is not `walback_changes`, but one of those for when that is locked.
    #[serde(default)]
    pub in_spare: bool,
    /// Where rows come by name and no trigger reports a rename: something that every rename changes.
    #[serde(default)]
    pub naming: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ColumnDef {
    pub number: i16,
    pub name: String,
    pub type_id: Oid,
    /// As SQL, with its length.
    pub type_name: Sql,
    pub form: TypeForm,
    /// Where its catalog row lies, which any change to the column moves.
    pub stamp: String,
    pub not_null: bool,
    /// The enum labels and composite fields that its text is made of. Old text stays valid while its facts hold.
    pub type_facts: Vec<String>,
    pub generated: bool,
    /// The value that rows older than the column have.
    pub missing: Option<String>,
}

impl ColumnDef {
    /// Whether a cast from that column's type leaves the text of every value as it is, and so loses nothing.
    fn keeps_text_of(&self, old: &Self) -> bool {
        let is_integer = |column: &Self| ["smallint", "integer", "bigint"].contains(&&*column.type_name);
        let is_verbatim = is_integer(old) || old.type_name == "uuid" || old.type_name.starts_with("character varying");
        is_integer(old) && (is_integer(self) || self.type_name == "numeric") || is_verbatim && self.type_name == "text"
    }

    /// Its type, or text in place of one of the user's, which may be gone.
    pub fn built_in_type(&self) -> super::sql::Sql {
        if self.type_id < super::FIRST_USER_OID { self.type_name.clone() } else { "text".into() }
    }
}

impl ColumnDef {
    /// The transaction that wrote its catalog row.
    pub fn writer(&self) -> u32 {
        self.stamp.split('(').next().and_then(|xid| xid.parse().ok()).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TypeForm {
    /// The type under any domains.
    pub base: Oid,
    /// It is an enum, or an array of one.
    pub label: bool,
    pub labels: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyDef {
    pub index: Oid,
    pub columns: Vec<i16>,
    pub deferrable: bool,
}

/// A foreign key with ON DELETE CASCADE.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cascade {
    pub parent: Oid,
    pub columns: Vec<i16>,
}

impl TableDef {
    /// Empty if it has no key.
    pub fn key_names(&self) -> Vec<String> {
        let numbers = self.key.iter().flat_map(|key| &key.columns);
        numbers.map(|number| Some(self.column(*number)?.name.clone())).collect::<Option<_>>().unwrap_or_default()
    }

    pub const WAS_EXCLUDED: &str = "it was excluded under another name or parent";

    pub const LOST_A_CHANGE: &str = "a change to it could not be journaled";

    pub fn qualified(&self) -> String {
        qualified(&self.schema, &self.name)
    }

    pub fn quoted(&self) -> Sql {
        sql!("{}.{}", quote(&self.schema), quote(&self.name))
    }

    /// For a FROM clause: with its partitions, and without the children that inherit from it.
    pub fn relation(&self) -> Sql {
        sql!("{}{}", if self.partitioned { "" } else { "only " }, self.quoted())
    }

    pub fn is_excluded(&self) -> bool {
        self.obstacle.as_deref() == Some("excluded")
    }

    /// Its rows must reach no file of ours.
    pub fn is_withheld(&self) -> bool {
        self.is_excluded() || self.obstacle.as_ref().is_some_and(|why| why.starts_with(Self::WAS_EXCLUDED))
    }

    /// Why a change is missing, in a version that stands for the moment of that.
    pub fn lost_change(&self) -> Option<&str> {
        self.obstacle.as_deref().filter(|why| why.starts_with(Self::LOST_A_CHANGE))
    }

    /// It is unprotected by the operator's own choice.
    pub fn is_left_out(&self) -> bool {
        self.is_excluded() || self.is_unlogged()
    }

    pub fn is_unlogged(&self) -> bool {
        self.obstacle.as_deref() == Some("it is unlogged")
    }

    /// It holds rows, the operator wants it protected, and it is not.
    pub fn is_exposed(&self) -> bool {
        !self.partitioned && self.membership.is_none() && !self.is_excluded()
    }

    pub fn column(&self, number: i16) -> Option<&ColumnDef> {
        self.columns.iter().find(|column| column.number == number)
    }

    pub fn column_named(&self, name: &str) -> Option<&ColumnDef> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// Whether rows of one definition are rows of the other. VACUUM FULL and REINDEX change the rest unannounced.
    pub fn same_rows(&self, other: &Self) -> bool {
        let essence = |c: &ColumnDef| (c.number, c.name.clone(), c.type_id, c.type_facts.clone(), c.generated);
        (self.root, self.membership) == (other.root, other.membership)
            && self.columns.iter().map(essence).eq(other.columns.iter().map(essence))
    }
}

/// Which tables the operator wants protected.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Scope {
    /// Empty means all.
    pub schemas: Vec<String>,
    pub excluded: Vec<Pattern>,
    /// The tables of which no copy is kept.
    #[serde(default)]
    pub uncopied: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub excluded_columns: Vec<ColumnRule>,
}

impl Scope {
    pub fn wants_copy(&self, table: &TableDef) -> bool {
        !self.uncopied.iter().any(|pattern| pattern.matches(&table.schema, &table.name))
    }

    pub fn includes(&self, schema: &str, table: &str) -> bool {
        (self.schemas.is_empty() || self.schemas.iter().any(|wanted| wanted == schema))
            && !self.excluded.iter().any(|pattern| pattern.matches(schema, table))
    }
}

#[derive(Clone, Debug)]
pub struct Version {
    pub since: EventId,
    pub xid: Xid,
    pub lsn: Lsn,
    pub time: DateTime<Utc>,
    pub def: Arc<TableDef>,
    pub dropped: bool,
    /// The columns whose values were computed anew without any row change being sent, and how.
    pub rewritten: Vec<(i16, Retyping)>,
    /// Those of the command that made it.
    pub settings: Arc<SessionSettings>,
}

impl Version {
    /// The columns of the version `before` whose values this one has rewritten, and may have given another text.
    pub fn altered<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = &'a ColumnDef> {
        self.rewritten.iter().filter_map(|(number, how)| {
            let (old, new) = (before.def.column(*number)?, self.def.column(*number)?);
            let is_same = matches!(how, Retyping::Plain | Retyping::Cast) && new.keeps_text_of(old);
            (!is_same).then_some(old)
        })
    }

    /// Those, and the columns in which a label or a field has another name from this version on.
    pub fn respelled<'a>(&'a self, before: &'a Self) -> impl Iterator<Item = &'a ColumnDef> {
        let has_lost_a_fact = |old: &&ColumnDef| {
            self.def
                .column(old.number)
                .is_some_and(|new| old.type_facts.iter().any(|own| !new.type_facts.contains(own)))
        };
        self.altered(before).chain(before.def.columns.iter().filter(has_lost_a_fact))
    }

    /// Whether each row is known by the same text as before: that of its key, or without one that of all its columns.
    fn keeps_identity(&self, before: &Self) -> bool {
        let telling = |def: &TableDef| match &def.key {
            Some(key) => key.columns.clone(),
            None => def.columns.iter().map(|column| column.number).collect(),
        };
        let columns = telling(&self.def);
        let prints_alike = |number: &i16| {
            let mut both = before.def.column(*number).zip(self.def.column(*number)).into_iter();
            both.all(|(old, new)| old.type_id == new.type_id || new.keeps_text_of(old))
        };
        columns == telling(&before.def)
            && columns.iter().all(prints_alike)
            && self.respelled(before).all(|old| !columns.contains(&old.number))
    }

    pub fn rewrite_of(&self, column: i16) -> Option<&Retyping> {
        self.rewritten.iter().find(|(number, _)| *number == column).map(|(_, how)| how)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    tables: BTreeMap<Oid, Vec<Version>>,
    pub objects: Objects,
    pub excluded: ExcludedColumns,
    /// That of the tables' values, as the journal has them.
    pub encoding: Encoding,
}

/// A change of type within one type, such as `USING cents / 100`, shows only in the column's stamp.
fn rewritten_columns(old: &TableDef, new: &TableDef, change: &SchemaChange) -> Vec<(i16, Retyping)> {
    let numbers = |def: &TableDef| def.columns.iter().map(|c| (c.number, c.type_id)).collect::<Vec<_>>();
    // Columns that changed with no command seen may have changed in any way.
    let unseen = change.command.is_none() && numbers(old) != numbers(new);
    let how = |column: &ColumnDef| {
        let Some(before) = old.column(column.number) else { return Some(Retyping::Unknown) };
        if unseen {
            return Some(Retyping::Unknown);
        }
        if let Some(conversions) = &change.conversions {
            let (.., is_cast) = conversions.iter().find(|own| (own.0, own.1) == (new.oid, column.number))?;
            // An expression that cannot be repeated.
            return Some(if *is_cast { Retyping::Plain } else { Retyping::Using(String::new()) });
        }
        let stated = || {
            change
                .retyping
                .as_ref()
                .map_or(Retyping::Unknown, |sql| Retyping::of(sql, (&before.name, &column.type_name)))
        };
        match (before.stamp != column.stamp).then(stated)? {
            Retyping::None => (before.type_name != column.type_name).then_some(Retyping::Unknown),
            how => Some(how),
        }
    };
    if !unseen && !change.rewritten.contains(&new.oid) {
        return Default::default();
    }
    new.columns.iter().filter_map(|column| Some((column.number, how(column)?))).collect()
}

impl Catalog {
    pub fn new(encoding: Encoding) -> Self {
        Self { encoding, ..Self::default() }
    }

    /// The tables in which a command computed new values for columns that they had.
    pub fn recomputed_by(&self, at: EventId, change: &SchemaChange) -> Vec<Oid> {
        let recomputes = |table: &&Oid| {
            let versions = self.versions(**table).windows(2);
            versions.filter(|pair| pair[1].since == at).any(|pair| {
                let computes = |how: &Retyping| matches!(how, Retyping::Using(_) | Retyping::Unknown);
                pair[1].rewritten.iter().any(|(number, how)| pair[0].def.column(*number).is_some() && computes(how))
            })
        };
        change.rewritten.iter().filter(recomputes).copied().collect()
    }

    pub fn record(&mut self, id: EventId, (xid, lsn, time): (Xid, Lsn, DateTime<Utc>), change: &SchemaChange) {
        let rewritten = change.tables.iter().filter(|def| change.rewritten.contains(&def.oid));
        let sides = rewritten.flat_map(|def| self.now(def.oid).into_iter().chain([def]));
        let has_money = sides.flat_map(|def| &def.columns).any(|column| column.type_name.starts_with("money"));
        let settings = Arc::new(change.session_settings(has_money));
        let version = |def, dropped, rewritten| Version {
            since: id,
            xid,
            lsn,
            time,
            def,
            dropped,
            rewritten,
            settings: settings.clone(),
        };
        for def in &change.tables {
            let versions = self.tables.entry(def.oid).or_default();
            let last = versions.last().filter(|last| !last.dropped);
            let seen = versions.iter().rfind(|version| change.saw(version.xid, xid));
            if [last, seen].into_iter().flatten().all(|known| known.def != *def) {
                let rewritten = last.map(|last| rewritten_columns(&last.def, def, change)).unwrap_or_default();
                versions.push(version(def.clone(), false, rewritten));
            }
        }
        // A note that was never completed cannot say which columns were rewritten.
        for oid in change.rewritten.iter().filter(|oid| change.tables.iter().all(|def| def.oid != **oid)) {
            if let Some(def) = self.now(*oid).cloned() {
                let all = def.columns.iter().map(|column| (column.number, Retyping::Unknown)).collect();
                self.tables.entry(*oid).or_default().push(version(def, false, all));
            }
        }
        let mut dropped = change.dropped.clone();
        if change.complete {
            let listed: rustc_hash::FxHashSet<Oid> = change.touched().collect();
            let seen = |oid: &Oid| self.versions(*oid).iter().all(|version| change.saw(version.xid, xid));
            dropped.extend(self.current().map(|def| def.oid).filter(|oid| !listed.contains(oid) && seen(oid)));
        }
        for oid in dropped {
            if let Some(def) = self.now(oid).cloned() {
                self.tables.entry(oid).or_default().push(version(def, true, Vec::new()));
            }
        }
        // DROP INDEX and a cascade describe no table, yet may take its key.
        for gone in &change.gone {
            let table = self.objects.now(*gone).and_then(|object| self.now(object.unit.as_relation()?));
            let is_key =
                |def: &&Arc<TableDef>| def.key.as_ref().is_some_and(|key| gone.as_relation() == Some(key.index));
            if let Some(def) = table.filter(is_key).map(|def| TableDef { key: None, ..(**def).clone() }) {
                self.tables.entry(def.oid).or_default().push(version(Arc::new(def), false, Vec::new()));
            }
        }
        self.objects.record(id, xid, change);
        match &change.excluded_columns {
            Some(rules) => self.exclude(rules, id),
            // A partition may come before its parent.
            None => while change.tables.iter().filter(|def| self.excluded.learn(def, id)).count() > 0 {},
        }
    }

    fn exclude(&mut self, rules: &[ColumnRule], id: EventId) {
        let mut excluded = ExcludedColumns::of(rules.to_vec());
        while self.all().flatten().filter(|version| excluded.learn(&version.def, id)).count() > 0 {}
        for (column, since) in &mut excluded.since {
            *since = self.excluded.since.get(column).copied().unwrap_or(id);
        }
        self.excluded = excluded;
    }

    pub fn forget(&mut self, units: &BTreeSet<ObjectId>) {
        self.tables.retain(|table, _| !units.contains(&ObjectId::relation(*table)));
        self.objects.forget(units);
    }

    /// As it was before an event.
    pub fn before(&self, end: EventId) -> Self {
        let earlier = |(oid, versions): (&Oid, &Vec<Version>)| {
            let versions: Vec<_> = versions.iter().take_while(|version| version.since < end).cloned().collect();
            (!versions.is_empty()).then_some((*oid, versions))
        };
        Self {
            tables: self.tables.iter().filter_map(earlier).collect(),
            objects: self.objects.before(end),
            excluded: self.excluded.clone(),
            encoding: self.encoding,
        }
    }

    /// Only the tables that exist, each under only its present name and parents.
    pub fn present(&self) -> Self {
        let last = |(oid, versions): (&Oid, &Vec<Version>)| {
            Some((*oid, vec![versions.last().filter(|last| !last.dropped)?.clone()]))
        };
        Self {
            tables: self.tables.iter().filter_map(last).collect(),
            objects: Objects::default(),
            excluded: self.excluded.clone(),
            encoding: self.encoding,
        }
    }

    /// Every version of every table that the journal has known.
    pub fn all(&self) -> impl Iterator<Item = &[Version]> {
        self.tables.values().map(Vec::as_slice)
    }

    pub fn versions(&self, table: Oid) -> &[Version] {
        self.tables.get(&table).map_or(&[], Vec::as_slice)
    }

    /// The version in force at an event, then all later ones. Empty if the table was unknown at the time.
    pub fn versions_from(&self, table: Oid, id: EventId) -> &[Version] {
        let versions = self.versions(table);
        versions.partition_point(|version| version.since <= id).checked_sub(1).map_or(&[], |at| &versions[at..])
    }

    /// Whether a command among some events has [respelled](Version::respelled) a column.
    pub fn is_respelled(&self, table: Oid, column: i16, events: std::ops::Range<EventId>) -> bool {
        let mut pairs = self.versions(table).windows(2).filter(|pair| events.contains(&pair[1].since));
        pairs.any(|pair| pair[1].respelled(&pair[0]).any(|old| old.number == column))
    }

    /// The first version after an event from which a table's rows are known by another text.
    pub fn next_identity(&self, table: Oid, id: EventId) -> Option<&Version> {
        let pairs = self.versions(table).windows(2).filter(|pair| pair[1].since > id);
        pairs.filter(|pair| !pair[1].keeps_identity(&pair[0])).map(|pair| &pair[1]).next()
    }

    /// The definition in force at an event, or else the first.
    pub fn def_at(&self, table: Oid, id: EventId) -> Option<&Arc<TableDef>> {
        self.versions_from(table, id).first().or(self.versions(table).first()).map(|version| &version.def)
    }

    /// The version with which a table lost the name that it had at an event, and the newer table that had it after that transaction.
    pub fn successor(&self, table: Oid, from: EventId) -> Option<(&Version, Oid)> {
        let (first, later) = self.versions_from(table, from).split_first()?;
        let has_name = |version: &Version| {
            !version.dropped && (&version.def.schema, &version.def.name) == (&first.def.schema, &first.def.name)
        };
        let leaving = later.iter().find(|version| !has_name(version))?;
        let mut last_states =
            self.all().filter_map(|versions| versions.iter().rfind(|version| version.xid == leaving.xid));
        let heir = last_states.find(|version| has_name(version) && version.def.oid != table)?.def.oid;
        (self.versions(heir)[0].since > from).then_some((leaving, heir))
    }

    /// The version that a command gave a table or, as only those are rewritten, one of its partitions.
    pub fn rewrite_at(&self, table: Oid, at: EventId) -> Option<&Version> {
        let mut made = self.all().filter_map(|versions| versions.iter().find(|version| version.since == at));
        made.find(|version| !version.rewritten.is_empty() && [version.def.oid, version.def.root].contains(&table))
    }

    /// The time zone in which a command's conversion of a column is taken back.
    pub fn zone_of_conversion(&self, table: Oid, column: &str, at: EventId) -> Option<String> {
        let how = self.rewrite_at(table, at).and_then(|new| new.rewrite_of(new.def.column_named(column)?.number));
        how.and_then(Retyping::named_zone).or_else(|| Some(self.objects.commands.get(&at)?.time_zone.clone()))
    }

    /// The same for a row change. The rows of CREATE TABLE AS come before their table's definition.
    pub fn versions_for_row(&self, table: Oid, id: EventId, xid: Xid) -> &[Version] {
        match self.versions(table) {
            all @ [first, ..] if first.since > id && first.xid == xid => all,
            _ => self.versions_from(table, id),
        }
    }

    pub fn now(&self, table: Oid) -> Option<&Arc<TableDef>> {
        self.versions(table).last().filter(|version| !version.dropped).map(|version| &version.def)
    }

    pub fn current(&self) -> impl Iterator<Item = &Arc<TableDef>> {
        self.tables.keys().filter_map(|oid| self.now(*oid))
    }

    /// The top of the table's partition tree when it was last seen.
    pub fn root(&self, table: Oid) -> Oid {
        self.versions(table).last().map_or(table, |version| version.def.root)
    }

    /// The column's latest name. One that was dropped and whose name a neighbour took has `_dropped` added.
    pub fn column_name(&self, table: Oid, number: i16) -> String {
        let versions = self.versions(table);
        let latest = |number: i16| {
            versions.iter().enumerate().rev().find_map(|(at, then)| Some((at, &then.def.column(number)?.name)))
        };
        let Some((at, name)) = latest(number) else { return format!("column {number}") };
        let neighbours = versions[at].def.columns.iter().take_while(|_| at + 1 < versions.len());
        let heirs =
            neighbours.filter_map(|other| latest(other.number)).filter(|(later, own)| *later > at && *own == name);
        name.clone() + &"_dropped".repeat(heirs.count())
    }

    /// The table's latest name.
    pub fn name(&self, table: Oid) -> String {
        match self.versions(table).last() {
            Some(last) => last.def.qualified(),
            None if table == super::Layout::UNKNOWN_TABLE => "a table with no journaled definition".into(),
            None => format!("the table with OID {table}"),
        }
    }
}
