//! Schema objects as `walback.objects` describes them.

use super::sql::Sql;
use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Oid, Properties};

const RELATIONS: Oid = 1259;
const LABELS: Oid = 3501;
const CONSTRAINTS: Oid = 2606;
/// Added to the class of an object that only a redo's target has.
pub const FOREIGN: Oid = 1_000_000;

/// An object's address in the catalog: the OID of its class, its own, and its column number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub Oid, pub Oid, pub i32);

impl ObjectId {
    pub fn relation(oid: Oid) -> Self {
        Self(RELATIONS, oid, 0)
    }

    pub fn column(table: Oid, number: i16) -> Self {
        Self(RELATIONS, table, number.into())
    }

    pub fn label(oid: Oid) -> Self {
        Self(LABELS, oid, 0)
    }

    pub fn is_constraint(self) -> bool {
        self.0 % FOREIGN == CONSTRAINTS
    }

    pub fn as_relation(self) -> Option<Oid> {
        (self == Self::relation(self.1)).then_some(self.1)
    }
}

/// An object's parent is of a kind that comes earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ObjectKind {
    /// Its owner, rights and settings.
    Database,
    /// The default privileges in all schemas, and the rights on built-in objects.
    Defaults,
    Schema,
    Extension,
    Enum,
    Label,
    Domain,
    /// A composite or a range.
    Type,
    Attribute,
    Function,
    /// Any rarer kind, such as a cast or a collation. Its text has the noun.
    Other,
    Sequence,
    Table,
    Column,
    View,
    #[serde(rename = "materialized view")]
    #[strum(serialize = "materialized view")]
    MaterializedView,
    #[serde(rename = "view column")]
    #[strum(serialize = "view column")]
    ViewColumn,
    Default,
    /// The sequence of an identity column.
    Identity,
    Index,
    Constraint,
    Trigger,
    Rule,
    Policy,
    Statistics,
    #[serde(rename = "publication entry")]
    #[strum(serialize = "publication entry")]
    PublicationEntry,
}

impl ObjectKind {
    pub fn noun(self) -> &'static str {
        self.into()
    }

    /// Its rows or values die with it, so a namesake is another thing unless the drop is being undone.
    pub fn holds_data(self) -> bool {
        use ObjectKind::*;
        matches!(self, Schema | Table | Column | Sequence | Enum | Domain | Type)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Object {
    pub kind: ObjectKind,
    pub id: ObjectId,
    /// The object that it is always described with, such as an index's table.
    pub unit: ObjectId,
    pub parent: Option<ObjectId>,
    pub name: String,
    /// A digest of its definition that no rename changes.
    pub stamp: String,
    /// Its definition as SQL, under the names of the time.
    #[serde(default)]
    pub text: Properties,
    /// What can be set apart from the definition: the owner, each privilege, the comment, options.
    #[serde(deserialize_with = "set_by_users")]
    pub facets: Properties,
    /// Ordered references, such as a table's parents or a foreign key's columns.
    #[serde(default)]
    pub links: BTreeMap<String, Vec<ObjectId>>,
    pub uses: Vec<ObjectId>,
    /// Its rows in the catalog, as `CATALOG.COLUMN`, without what is zero or is never compared. Empty in a description
    /// from version 1 of the schema.
    #[serde(default, skip_serializing_if = "Properties::is_empty")]
    pub row: Properties,
    /// Its address in the server, if that is no longer its id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved_to: Option<ObjectId>,
}

/// `code IN ('a', 'b')` on a varchar is printed with a cast of the array that nobody wrote. Read again, that cast would
/// go to each element, and give another definition. Without it, the server adds it as it did the first time.
fn as_parsed(printed: &str) -> String {
    let mut parsed = String::new();
    let mut rest = printed;
    loop {
        let (plain, quoted) = rest.split_at(rest.find(['\'', '"']).unwrap_or(rest.len()));
        parsed += &plain.replace("::character varying])::text[])", "::character varying]))");
        let Some(mark) = quoted.chars().next() else { return parsed };
        let end = quoted[1..].find(mark).map_or(quoted.len(), |at| at + 2);
        parsed += &quoted[..end];
        rest = &quoted[end..];
    }
}

/// PostgreSQL keeps bookkeeping of its own among the options, under names that begin with `pg_`, such as `pg_attver`.
/// No statement can set those, so they are no part of a definition. Every description passes through here, whether it
/// comes from the slot, the journal or a live catalog.
fn set_by_users<'de, D: Deserializer<'de>>(from: D) -> Result<Properties, D::Error> {
    let mut facets = BTreeMap::<String, String>::deserialize(from)?;
    if let Some(all) = facets.remove("options") {
        let mut options: Vec<String> = serde_json::from_str(&all).map_err(de::Error::custom)?;
        options.retain(|option| !option.starts_with("pg_"));
        if !options.is_empty() {
            facets.insert("options".into(), serde_json::json!(options).to_string());
        }
    }
    Ok(facets.into())
}

impl Object {
    /// Empty if it has no such part.
    pub fn text(&self, part: &str) -> &str {
        self.text.get(part).map_or("", String::as_str)
    }

    pub fn facet(&self, name: &str) -> Option<&str> {
        self.facets.get(name).map(String::as_str)
    }

    /// A part of its text that the server printed as SQL.
    pub fn sql(&self, part: &str) -> Sql {
        match self.kind {
            ObjectKind::Function | ObjectKind::Other => Sql::trusted(self.text(part)),
            _ => Sql::trusted(as_parsed(self.text(part))),
        }
    }

    /// A facet that is a keyword or a number.
    pub fn keyword(&self, name: &str) -> Option<Sql> {
        self.facet(name).map(Sql::trusted)
    }

    pub fn link(&self, name: &str) -> &[ObjectId] {
        self.links.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn address(&self) -> ObjectId {
        self.moved_to.unwrap_or(self.id)
    }

    /// What DROP calls it.
    pub fn noun(&self) -> Sql {
        match self.kind {
            ObjectKind::Other => self.sql("noun"),
            ObjectKind::Table if self.is_foreign() => "foreign table".into(),
            kind => kind.noun().into(),
        }
    }

    pub fn is_foreign(&self) -> bool {
        !self.text("server").is_empty()
    }

    /// Its own id, and every other that it holds.
    pub fn references_mut(&mut self) -> impl Iterator<Item = &mut ObjectId> {
        let others = self.uses.iter_mut().chain(self.links.values_mut().flatten()).chain(&mut self.parent);
        others.chain([&mut self.id, &mut self.unit])
    }

    /// Its facets with each role's OID replaced.
    pub fn facets_with_roles(&self, mut role: impl FnMut(&str) -> String) -> Properties {
        let mut each = |text: &str| text.split(' ').map(&mut role).collect::<Vec<_>>().join(" ");
        let facets = self.facets.iter().map(|(name, value)| match name.as_str() {
            "owner" | "roles" => (name.clone(), each(value)),
            _ if name.starts_with("grant ") || name.starts_with("right ") => (each(name), value.clone()),
            _ => (name.clone(), value.clone()),
        });
        facets.collect()
    }

    /// Whether two readings show the same object. Text is left aside, as renames age it.
    pub fn agrees_with(&self, other: &Self) -> bool {
        (self.parent, &self.name, &self.stamp, &self.facets, &self.links, &self.row)
            == (other.parent, &other.name, &other.stamp, &other.facets, &other.links, &other.row)
    }

    /// The column that a sequence belongs to, by OWNED BY or as its identity.
    pub fn owning_column(&self) -> Option<&ObjectId> {
        let identity_of = if self.kind == ObjectKind::Identity { self.parent.as_ref() } else { None };
        self.link("owned_by").first().or(identity_of)
    }
}
