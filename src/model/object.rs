//! Schema objects as `walback.objects` describes them, and the state of each at every point of the journal.

use super::sql::Sql;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{EventId, Oid, SchemaChange, Xid};

const RELATIONS: Oid = 1259;
const LABELS: Oid = 3501;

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

    pub fn as_relation(self) -> Option<Oid> {
        (self == Self::relation(self.1)).then_some(self.1)
    }
}

/// An object's parent is of a kind that comes earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ObjectKind {
    Schema,
    Extension,
    Enum,
    Label,
    Domain,
    /// A composite or a range.
    Type,
    Attribute,
    Function,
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
    pub text: BTreeMap<String, String>,
    /// What can be set apart from the definition: the owner, each privilege, the comment, options.
    #[serde(deserialize_with = "set_by_users")]
    pub facets: BTreeMap<String, String>,
    /// Ordered references, such as a table's parents or a foreign key's columns.
    #[serde(default)]
    pub links: BTreeMap<String, Vec<ObjectId>>,
    pub uses: Vec<ObjectId>,
}

/// PostgreSQL keeps bookkeeping of its own among the options, under names that begin with `pg_`, such as `pg_attver`.
/// No statement can set those, so they are no part of a definition. Every description passes through here, whether it
/// comes from the slot, the journal or a live catalog.
fn set_by_users<'de, D: Deserializer<'de>>(from: D) -> Result<BTreeMap<String, String>, D::Error> {
    let mut facets = BTreeMap::<String, String>::deserialize(from)?;
    if let Some(all) = facets.remove("options") {
        let mut options: Vec<String> = serde_json::from_str(&all).map_err(de::Error::custom)?;
        options.retain(|option| !option.starts_with("pg_"));
        if !options.is_empty() {
            facets.insert("options".into(), serde_json::json!(options).to_string());
        }
    }
    Ok(facets)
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
        Sql::trusted(self.text(part))
    }

    /// A facet that is a keyword or a number.
    pub fn keyword(&self, name: &str) -> Option<Sql> {
        self.facet(name).map(Sql::trusted)
    }

    pub fn link(&self, name: &str) -> &[ObjectId] {
        self.links.get(name).map_or(&[], Vec::as_slice)
    }

    /// The column that a sequence belongs to, by OWNED BY or as its identity.
    pub fn owning_column(&self) -> Option<&ObjectId> {
        let identity_of = if self.kind == ObjectKind::Identity { self.parent.as_ref() } else { None };
        self.link("owned_by").first().or(identity_of)
    }
}

#[derive(Clone, Debug)]
pub struct State {
    pub since: EventId,
    pub xid: Xid,
    /// `None` once it is dropped.
    pub object: Option<Arc<Object>>,
}

/// A command that the event trigger reported.
#[derive(Clone, Debug)]
pub struct Reported {
    pub xid: Xid,
    pub description: String,
    /// Otherwise a new owner comes from a REASSIGN OWNED, which fires no trigger.
    pub sets_owner: bool,
    pub restarts: bool,
    pub time_zone: String,
    /// Why the journal cannot tell all that it did.
    pub opaque: Option<String>,
    /// For each sequence that it named: the next value before it, and after it.
    pub positions: BTreeMap<Oid, (Option<i128>, Option<i128>)>,
}

#[derive(Clone, Debug, Default)]
pub struct Objects {
    states: BTreeMap<ObjectId, Vec<State>>,
    /// All that each unit has ever held.
    members: BTreeMap<ObjectId, BTreeSet<ObjectId>>,
    changed: BTreeMap<EventId, Vec<ObjectId>>,
    /// The identities that each table has ever had.
    identities: BTreeMap<Oid, BTreeSet<ObjectId>>,
    pub commands: BTreeMap<EventId, Reported>,
    /// The latest reading of each sequence's next value.
    pub positions: BTreeMap<Oid, i128>,
    /// Units that were locked when they should have been read, so that the journal's idea of them is out of date.
    pub unread: BTreeSet<ObjectId>,
    /// The latest name of each role, by its OID.
    pub roles: BTreeMap<String, String>,
}

/// An object without what changes by itself, so that two readings can be compared.
fn steady(object: &Arc<Object>) -> Arc<Object> {
    let mut object = object.clone();
    if object.text.contains_key("position") {
        Arc::make_mut(&mut object).text.remove("position");
    }
    object
}

impl Objects {
    pub fn record(&mut self, id: EventId, xid: Xid, change: &SchemaChange) {
        let mut found: BTreeMap<ObjectId, Option<Arc<Object>>> = BTreeMap::new();
        let all: Vec<ObjectId> = if change.complete { self.members.keys().copied().collect() } else { Vec::new() };
        for unit in change.units.iter().chain(&change.gone).chain(&all).filter(|unit| !change.unread.contains(unit)) {
            found.extend(self.members.get(unit).into_iter().flatten().map(|member| (*member, None)));
        }
        found.extend(change.gone.iter().map(|gone| (*gone, None)));
        // DROP IDENTITY reports no drop, but ALTER TABLE describes each sequence that its table still has.
        let alters = change.command.as_ref().is_some_and(|command| command.tag == "ALTER TABLE");
        let identities = change
            .tables
            .iter()
            .filter(|table| alters && change.units.contains(&ObjectId::relation(table.oid)))
            .filter_map(|table| self.identities.get(&table.oid));
        found.extend(identities.flatten().filter(|own| !change.units.contains(own)).map(|gone| (*gone, None)));
        found.extend(change.objects.iter().map(|object| (object.id, Some(steady(object)))));

        self.roles.extend(change.roles.clone());
        let mut opaque = self.unmodelled(change);
        let was_unread = change.units.iter().chain(&change.gone).filter(|unit| self.unread.remove(unit)).count() > 0;
        self.unread.extend(change.unread.iter().filter(|unit| !change.recheck || !self.members.contains_key(unit)));
        if was_unread || !change.unread.is_empty() {
            opaque = Some("something that it changed was locked when walback had to read its definition".into());
        }
        for (object, now) in found {
            let states = self.states(object);
            // The trigger may have read an older catalog than the one that the journal has by now.
            let seen = states.iter().rposition(|state| change.saw(state.xid, xid));
            let holds = |at: Option<usize>| at.and_then(|at| states[at].object.as_ref()) == now.as_ref();
            let last = states.len().checked_sub(1);
            let is_gone = now.is_none() && change.gone.contains(&object);
            if holds(last) || holds(seen) && !is_gone {
                continue;
            } else if seen != last && !is_gone {
                opaque = Some("it ran beside another change to the same object".into());
            } else if let Some(new) = now.as_ref().filter(|new| last.is_none() && !change.may_create(new)) {
                opaque = Some(format!("the {} {} was made unseen", new.kind.noun(), new.name));
            }
            if let Some(now) = &now {
                self.members.entry(now.unit).or_default().insert(object);
                if let Some(column) = now.parent
                    && now.kind == ObjectKind::Identity
                {
                    self.identities.entry(column.1).or_default().insert(object);
                }
            }
            self.states.entry(object).or_default().push(State { since: id, xid, object: now });
            self.changed.entry(id).or_default().push(object);
        }

        let mut positions: BTreeMap<Oid, (Option<i128>, Option<i128>)> = BTreeMap::new();
        for (sequence, position) in &change.positions {
            positions.entry(*sequence).or_default().0 = position.parse().ok();
        }
        for object in change.objects.iter().filter(|object| object.text.contains_key("position")) {
            positions.entry(object.id.1).or_default().1 = object.text("position").parse().ok();
        }
        self.positions.extend(positions.iter().filter_map(|(oid, (before, after))| Some((*oid, after.or(*before)?))));
        if let Some(command) = &change.command {
            let description = command.describe();
            let time_zone = change.time_zone.clone();
            self.commands.insert(
                id,
                Reported {
                    xid,
                    description,
                    sets_owner: change.sets_owner,
                    restarts: change.restarts,
                    time_zone,
                    opaque,
                    positions,
                },
            );
        }
    }

    /// What an extension or a range type brought along needs no model of its own.
    fn unmodelled(&self, change: &SchemaChange) -> Option<String> {
        let owners = change.gone.iter().filter_map(|gone| self.now(*gone));
        let brought: BTreeSet<Oid> =
            owners.flat_map(|owner| owner.text("members").split(' ')).filter_map(|oid| oid.parse().ok()).collect();
        let names: Vec<_> = change.unmodelled.iter().filter(|(oid, _)| !brought.contains(oid)).collect();
        let list = super::words::list(names.iter().map(|(_, name)| name));
        (!names.is_empty()).then(|| format!("walback keeps no definition of {list}"))
    }

    /// As they were before an event.
    pub fn before(&self, end: EventId) -> Self {
        let mut earlier = self.clone();
        for object in earlier.changed.split_off(&end).into_values().flatten() {
            earlier.states.entry(object).or_default().retain(|state| state.since < end);
        }
        earlier.commands.split_off(&end);
        earlier
    }

    pub fn states(&self, object: ObjectId) -> &[State] {
        self.states.get(&object).map_or(&[], Vec::as_slice)
    }

    pub fn now(&self, object: ObjectId) -> Option<&Arc<Object>> {
        self.states(object).last()?.object.as_ref()
    }

    /// As it was just after an event or, if it did not exist then, when it last did or first did.
    pub fn near(&self, object: ObjectId, id: EventId) -> Option<&Arc<Object>> {
        let (past, future) = self.states(object).split_at(self.states(object).partition_point(|s| s.since <= id));
        past.iter().rev().chain(future).find_map(|state| state.object.as_ref())
    }

    pub fn current(&self) -> impl Iterator<Item = &Arc<Object>> {
        self.states.values().filter_map(|states| states.last()?.object.as_ref())
    }

    /// The name of the role that owned a table around an event.
    pub fn owner(&self, table: Oid, id: EventId) -> Option<String> {
        self.roles.get(self.near(ObjectId::relation(table), id)?.facet("owner")?).cloned()
    }

    /// The objects that exist in a unit.
    pub fn within(&self, unit: ObjectId) -> impl Iterator<Item = &Arc<Object>> {
        self.ever_within(unit).filter_map(|member| self.now(member))
    }

    pub fn ever_within(&self, unit: ObjectId) -> impl Iterator<Item = ObjectId> {
        self.members.get(&unit).into_iter().flatten().copied()
    }

    /// Each event from this one on that changed objects, with those.
    pub fn changes_from(&self, id: EventId) -> impl Iterator<Item = (EventId, &[ObjectId])> {
        self.changed.range(id..).map(|(id, objects)| (*id, objects.as_slice()))
    }

    /// Whether an expression has the name of a function of the user's in it.
    pub fn may_be_called_by(&self, expression: &str) -> bool {
        let all = self.states.values().flatten().filter_map(|state| state.object.as_ref());
        let text = expression.to_lowercase();
        let words: Vec<&str> = text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
        all.filter(|object| object.kind == ObjectKind::Function).any(|function| {
            let name = function.name.to_lowercase();
            name.split(|c: char| !c.is_alphanumeric() && c != '_').next().is_some_and(|first| words.contains(&first))
        })
    }

    /// Whether any function has been replaced or altered after an event. One may call another.
    pub fn has_altered_function(&self, after: EventId) -> bool {
        self.changes_from(after + 1).any(|(at, ids)| {
            let pairs = ids.iter().flat_map(|id| self.states(*id).windows(2)).filter(|pair| pair[1].since == at);
            pairs.filter_map(|pair| pair[0].object.as_ref()).any(|old| old.kind == ObjectKind::Function)
        })
    }

    /// The names of the object and of what it lies in, outermost first.
    pub fn path(&self, object: ObjectId, id: EventId) -> Vec<String> {
        let Some(found) = self.near(object, id) else { return Vec::new() };
        let mut path = found.parent.map(|parent| self.path(parent, id)).unwrap_or_default();
        path.push(found.name.clone());
        path
    }

    /// Whether a fresh reading of these units is what the journal has. Text is left aside, as renames age it.
    pub fn agree(&self, units: &BTreeSet<ObjectId>, live: &[Arc<Object>]) -> bool {
        let essence =
            |o: &Arc<Object>| (o.id, (o.parent, o.name.clone(), o.stamp.clone(), o.facets.clone(), o.links.clone()));
        let journaled: BTreeMap<_, _> = units.iter().flat_map(|unit| self.within(*unit)).map(essence).collect();
        journaled == live.iter().map(essence).collect()
    }
}
