//! The statements that rename things, and the names that other statements use meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::merge::wordings;
use super::names::{Names, Place};
use super::script::{Builder, Lock};
use super::wanted::SchemaConflict;
use crate::model::sql::{Joined, Sql, literal, quote, sql};
use crate::model::{EventId, Object, ObjectId, ObjectKind as Kind};

fn is_key(object: &Object) -> bool {
    object.kind == Kind::Constraint && ["p", "u", "x"].contains(&object.text("type"))
}

fn slot(object: &Object, place: &Place, parent_of: impl Fn(ObjectId) -> Option<ObjectId>) -> Slot {
    let (parent, name) = place.clone();
    match object.kind {
        Kind::Index | Kind::Constraint if object.kind == Kind::Index || is_key(object) => {
            (Kind::Table, parent.and_then(parent_of), name)
        }
        Kind::Identity => (Kind::Table, parent.and_then(&parent_of).and_then(&parent_of), name),
        Kind::Enum | Kind::Domain | Kind::Type | Kind::Sequence | Kind::View | Kind::MaterializedView => {
            (Kind::Table, parent, name)
        }
        Kind::Function => (Kind::Function, parent, format!("{name}({})", object.text("arguments"))),
        Kind::Other => (Kind::Other, parent, format!("{} {name}{}", object.text("noun"), object.text("arguments"))),
        kind => (kind, parent, name),
    }
}

/// Names that must differ: the group, what holds it, and the name.
type Slot = (Kind, Option<ObjectId>, String);

impl<'a> Builder<'a> {
    pub fn object(&self, lineage: ObjectId) -> &'a Object {
        self.wanted_schema.any(lineage).expect("the script handles only objects that the journal knows")
    }

    pub fn exists(&self, lineage: ObjectId) -> bool {
        self.names.place(lineage).is_some()
    }

    fn parent(&self, lineage: ObjectId) -> Option<ObjectId> {
        self.names.place(lineage)?.0
    }

    /// Its own name, quoted.
    pub fn bare(&self, lineage: ObjectId) -> Sql {
        quote(self.names.place(lineage).map_or(&self.object(lineage).name, |(_, name)| name))
    }

    /// With its schema.
    pub fn name(&self, lineage: ObjectId) -> Sql {
        let mut schema = self.parent(lineage);
        while let Some(outer) = schema.and_then(|inner| self.parent(inner)) {
            schema = Some(outer);
        }
        schema.map_or_else(|| self.bare(lineage), |schema| sql!("{}.{}", self.bare(schema), self.bare(lineage)))
    }

    /// The name of the relation or type that the object is a part of.
    pub fn holder(&self, lineage: ObjectId) -> Sql {
        let column =
            self.parent(lineage).filter(|parent| matches!(self.object(*parent).kind, Kind::Column | Kind::ViewColumn));
        self.name(self.parent(column.unwrap_or(lineage)).unwrap_or(lineage))
    }

    /// The object as ALTER, DROP and COMMENT ON name it.
    pub fn reference(&self, lineage: ObjectId) -> Sql {
        let object = self.object(lineage);
        match object.kind {
            Kind::Schema | Kind::Extension => sql!("{} {}", object.kind.noun(), self.bare(lineage)),
            Kind::Database => sql!("database {}", quote(&self.server.database)),
            Kind::Other => {
                let name = match object.text("noun") {
                    _ if object.name.is_empty() => Sql::new(),
                    // The name of an operator is symbols, and takes no quotes.
                    "operator" => sql!(
                        "{}.{}",
                        self.parent(lineage).map(|schema| self.bare(schema)).unwrap_or("pg_catalog".into()),
                        Sql::trusted(&object.name)
                    ),
                    _ => self.name(lineage),
                };
                sql!("{} {name}{}", object.noun(), object.sql("arguments"), name)
            }
            Kind::Enum => sql!("type {}", self.name(lineage)),
            Kind::Identity => sql!("sequence {}", self.name(lineage)),
            Kind::Function => {
                let types: Vec<_> = object.link("arguments").iter().map(|used| self.name(*used)).collect();
                sql!("routine {}({})", self.name(lineage), self.arguments(object, &types))
            }
            Kind::Column | Kind::ViewColumn | Kind::Attribute => {
                sql!("column {}.{}", self.holder(lineage), self.bare(lineage))
            }
            Kind::Constraint if self.object(object.unit).kind == Kind::Domain => {
                sql!("constraint {} on domain {}", self.bare(lineage), self.holder(lineage))
            }
            Kind::Constraint | Kind::Trigger | Kind::Rule | Kind::Policy => {
                sql!("{} {} on {}", object.kind.noun(), self.bare(lineage), self.holder(lineage))
            }
            _ => sql!("{} {}", object.noun(), self.name(lineage)),
        }
    }

    /// `types` has today's names for the arguments whose types are not built in.
    fn arguments(&self, function: &Object, types: &[Sql]) -> Sql {
        let listed: Vec<Sql> = serde_json::from_str(function.text("signature")).unwrap_or_default();
        let mut types = types.iter();
        let named = |argument: &Sql| match argument.starts_with('?') {
            true => argument.replace_first("?", types.next().cloned().unwrap_or_default()),
            false => argument.clone(),
        };
        listed.iter().map(named).joined(", ")
    }

    fn occupant(&self, lineage: ObjectId, place: &Place) -> Option<ObjectId> {
        let slot_of = |lineage: ObjectId, place: &Place| slot(self.object(lineage), place, |id| self.parent(id));
        let holders = self.names.holders.get(&place.1).into_iter().flatten().copied();
        holders
            .filter(|other| *other != lineage)
            .find(|other| slot_of(*other, &self.names.places[other]) == slot_of(lineage, place))
    }

    /// Makes room for an object, by giving whatever is in its place a name of ours for the time being.
    pub fn vacate(&mut self, lineage: ObjectId, place: &Place) {
        if let Some(other) = self.occupant(lineage, place)
            && !place.1.is_empty()
            && self.object(other).kind != Kind::PublicationEntry
        {
            self.set_aside(other);
        }
    }

    /// A table takes its indexes and sequences along to another schema, where their names must be free too.
    fn vacate_for_parts(&mut self, table: ObjectId, schema: ObjectId) {
        let slot_of =
            |lineage: ObjectId| slot(self.object(lineage), &self.names.places[&lineage], |id| self.parent(id));
        let is_part = |part: &ObjectId| {
            let above = self.names.owners.get(part).copied().or(self.parent(*part));
            above.is_some_and(|above| above == table || self.parent(above) == Some(table))
                && slot_of(*part).0 == Kind::Table
        };
        let names = self.names.places.keys().copied().filter(is_part).map(|part| slot_of(part).2);
        let in_the_way = |name: String| {
            let mut holders = self.names.holders.get(&name)?.iter().copied();
            holders.find(|other| slot_of(*other) == (Kind::Table, Some(schema), name.clone()))
        };
        for other in names.filter_map(in_the_way).collect::<Vec<_>>() {
            self.set_aside(other);
        }
    }

    fn set_aside(&mut self, lineage: ObjectId) {
        self.rename(lineage, &format!("walback_{}_{}_{}", lineage.0, lineage.1, lineage.2));
    }

    fn rename(&mut self, lineage: ObjectId, name: &str) {
        let Some((parent, old)) = self.names.place(lineage).cloned().filter(|(_, old)| old != name) else { return };
        let kind = self.object(lineage).kind;
        let new = quote(name);
        // These have one name throughout a family, which only the topmost table can change.
        let is_shared = kind == Kind::Column || kind == Kind::Constraint && self.object(lineage).text("type") == "c";
        let part = |names: &Names, table: ObjectId| {
            if kind == Kind::Column { names.column(table, &old) } else { names.constraint(table, &old) }
        };
        let above = parent.and_then(|table| self.names.parents.get(&table)).into_iter().flatten();
        if let Some(origin) = above.filter(|_| is_shared).find_map(|table| part(&self.names, *table)) {
            return self.rename(origin, name);
        } else if kind == Kind::PublicationEntry {
            return self.names.set(lineage, (parent, name.to_owned()));
        }
        self.script.is_partly_unreported |= self.object(lineage).text("noun") == "event trigger";
        self.vacate(lineage, &(parent, name.to_owned()));
        let holder = self.holder(lineage);
        let bare = self.bare(lineage);
        let of_domain = parent.is_some_and(|parent| self.object(parent).kind == Kind::Domain);
        self.push(match kind {
            Kind::Label => sql!("alter type {holder} rename value {} to {}", literal(&old), literal(name), holder),
            Kind::Attribute => sql!("alter type {holder} rename attribute {bare} to {new}", holder, bare, new),
            Kind::Column | Kind::ViewColumn => {
                sql!("alter table {holder} rename column {bare} to {new}", holder, bare, new)
            }
            Kind::Constraint if of_domain => {
                sql!("alter domain {holder} rename constraint {bare} to {new}", holder, bare, new)
            }
            Kind::Constraint => sql!("alter table {holder} rename constraint {bare} to {new}", holder, bare, new),
            _ => sql!("alter {} rename to {new}", self.reference(lineage), new),
        });
        if kind != Kind::Index {
            self.lock(lineage, Lock::Everything);
        }
        self.names.set(lineage, (parent, name.to_owned()));
        for table in parent.filter(|_| is_shared).map(|table| self.names.family(table)).unwrap_or_default() {
            if let Some(own) = part(&self.names, table) {
                self.names.set(own, (Some(table), name.to_owned()));
            }
        }
    }

    pub fn put(&mut self, lineage: ObjectId, (parent, name): &Place) {
        let Some((now, old)) = self.names.place(lineage).cloned() else { return };
        let schema = parent.filter(|parent| now != Some(*parent) && self.object(*parent).kind == Kind::Schema);
        // An owned sequence moves with its table, and a member with its extension.
        if let Some(schema) = schema
            && !self.names.owners.contains_key(&lineage)
            && self.object(lineage).link("extension").is_empty()
        {
            self.make(schema);
            if !self.exists(schema) {
                return self.refuse(lineage, "would have to pass through a schema that is gone");
            }
            self.vacate(lineage, &(Some(schema), old.clone()));
            self.vacate_for_parts(lineage, schema);
            self.push(sql!("alter {} set schema {}", self.reference(lineage), self.bare(schema)));
            self.lock(lineage, Lock::Everything);
            let owned = self.names.owners.iter().filter(|(_, column)| self.parent(**column) == Some(lineage));
            let others = self.names.places.keys().take_while(|_| self.object(lineage).kind == Kind::Extension).copied();
            let members = others.filter(|other| self.object(*other).link("extension") == [lineage]);
            for moved in owned.map(|(sequence, _)| *sequence).chain(members).chain([lineage]).collect::<Vec<_>>() {
                self.names.set(moved, (Some(schema), self.names.places[&moved].1.clone()));
            }
        }
        self.rename(lineage, name);
    }

    /// The journal's values carry the labels of today, so those are renamed only once the rows are written.
    pub fn final_place(&self, lineage: ObjectId) -> Place {
        let wanted = self.object(lineage);
        let keeps_its_name = wanted.kind == Kind::Label && !self.rows_written;
        let named = if keeps_its_name { self.wanted_schema.live(lineage).unwrap_or(wanted) } else { wanted };
        (wanted.parent, named.name.clone())
    }

    pub fn settle_names(&mut self) {
        // Making room moves other objects, which then need their names back too.
        for _ in 0..3 {
            let lineages =
                self.names.moved.iter().chain(self.wanted_schema.changed.keys()).copied().collect::<BTreeSet<_>>();
            let is_own = |lineage: &ObjectId| {
                let object = self.object(*lineage);
                object.facet("inherited").is_none() || object.kind != Kind::Column && object.text("type") != "c"
            };
            let mut lineages: Vec<_> = lineages
                .into_iter()
                .filter(|lineage| self.wanted_schema.get(*lineage).is_some() && is_own(lineage))
                .collect();
            lineages.sort_by_key(|lineage| (self.object(*lineage).kind == Kind::Sequence, self.object(*lineage).kind));
            lineages.into_iter().for_each(|lineage| self.put(lineage, &self.final_place(lineage)));
        }
    }

    /// Where everything that a text mentions was when it was written.
    fn mentioned(&self, (since, then): &(EventId, Arc<Object>)) -> Vec<(ObjectId, Place)> {
        let objects = self.wanted_schema.objects();
        let lineages = &self.wanted_schema.lineages;
        let whole = matches!(
            then.kind,
            Kind::Function | Kind::Other | Kind::Index | Kind::Trigger | Kind::Rule | Kind::Policy | Kind::Statistics
        );
        let mut pending: Vec<ObjectId> = then.uses.to_vec();
        if whole {
            pending.extend(then.parent);
        }
        let mut found = BTreeMap::new();
        while let Some(id) = pending.pop() {
            let Some(used) =
                objects.near(id, *since).filter(|used| !matches!(used.kind, Kind::Constraint | Kind::Index))
            else {
                continue;
            };
            let own_part = used.unit == then.unit && used.id != used.unit;
            if own_part && then.kind == Kind::Default {
                continue;
            }
            let place = (used.parent.map(|parent| lineages.of(parent)), used.name.clone());
            if found.insert((used.kind, lineages.of(id)), place).is_none() {
                if whole || !own_part || then.link("references").contains(&id) {
                    pending.extend(used.parent);
                }
                if matches!(used.kind, Kind::Enum | Kind::Type) && then.kind != Kind::Column {
                    pending.extend(objects.ever_within(id));
                }
            }
        }
        found.into_iter().map(|((_, lineage), place)| (lineage, place)).collect()
    }

    /// Picks the wording of a definition that needs the fewest renames, and makes those.
    pub fn wording(&mut self, wanted: &Object) -> (EventId, Arc<Object>) {
        let detours = |wording: &(EventId, Arc<Object>)| {
            let astray =
                |(lineage, place): &(ObjectId, Place)| self.names.place(*lineage).is_some_and(|now| now != place);
            self.mentioned(wording).into_iter().filter(astray).collect::<Vec<_>>()
        };
        let wordings = wordings(self.wanted_schema.objects(), &self.wanted_schema.lineages, wanted);
        let best = wordings
            .into_iter()
            .rev()
            .min_by_key(|wording| detours(wording).len())
            .expect("a definition comes from some state");
        for (lineage, place) in detours(&best) {
            self.script.uses_temporary_names |= self.rows_written;
            self.put(lineage, &place);
        }
        best
    }

    /// Objects to a name that later work has given to something else.
    pub fn check_names(&mut self) {
        let wanted_schema = self.wanted_schema;
        let slot_of =
            |object: &Object| slot(object, &(object.parent, object.name.clone()), |id| wanted_schema.get(id)?.parent);
        let mut taken: BTreeMap<Slot, ObjectId> = BTreeMap::new();
        for object in wanted_schema.changed.keys().filter_map(|lineage| wanted_schema.get(*lineage)) {
            let namesakes = self
                .names
                .holders
                .get(&object.name)
                .into_iter()
                .flatten()
                .filter_map(|lineage| wanted_schema.get(*lineage));
            let other = namesakes.filter(|other| other.id != object.id).find(|other| slot_of(other) == slot_of(object));
            if let Some(other) = other.map(|other| other.id).or(taken.insert(slot_of(object), object.id)) {
                let later_xids =
                    wanted_schema.objects().states(other).last().map(|state| state.xid).into_iter().collect();
                let problem =
                    format!("cannot have its name back: another {} has it now", self.object(other).kind.noun());
                let hint = "rename or drop that, or select its transaction too";
                self.script.schema_conflicts.push(SchemaConflict {
                    later_xids,
                    ..SchemaConflict::new("name_taken", wanted_schema.label(object.id), problem, hint)
                });
            }
        }
    }
}
