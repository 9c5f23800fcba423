//! What the source's objects are called in a target.
//!
//! An object has the name that the commands which took effect there gave it. One that was never made there stands
//! for whatever has its name, unless that is another of the source's objects: so what the application writes to a
//! table that bad work dropped and made again goes to the original.

use serde::{Deserialize, Serialize};

use super::ledger::Ledger;
use super::map::Mapping;
use crate::ddl::title;
use crate::journal::View;
use crate::model::name::Pattern;
use crate::model::{Catalog, EventId, Object, ObjectId, ObjectKind, Objects};

/// The part of the source that a follower takes in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FollowerScope {
    /// Empty means all.
    pub schemas: Vec<Pattern>,
    /// Only what was made from this event on.
    pub since: Option<EventId>,
}

impl FollowerScope {
    pub fn includes(&self, objects: &Objects, id: ObjectId) -> bool {
        let Some(object) = objects.near(id, EventId::MAX) else { return true };
        let whole = match (object.kind, object.parent) {
            (ObjectKind::Identity, Some(column)) => ObjectId::relation(column.1),
            _ => object.unit,
        };
        if let Some([parent]) = objects
            .near(whole, EventId::MAX)
            .filter(|table| table.facet("bound").is_some())
            .map(|table| table.link("parents"))
        {
            return self.includes(objects, *parent);
        }
        let in_schema = |pattern: &Pattern| {
            objects.path(whole, EventId::MAX).first().is_some_and(|schema| pattern.matches(schema, ""))
        };
        (self.schemas.is_empty() || object.kind == ObjectKind::Extension || self.schemas.iter().any(in_schema))
            && self.since.is_none_or(|since| objects.states(whole).first().is_some_and(|first| first.since >= since))
    }
}

#[derive(Clone, Copy)]
pub struct Naming<'a> {
    /// The source as it was at the target's position, and as the journal last has it.
    pub then: &'a Catalog,
    pub latest: &'a Catalog,
    /// The journal under the first of those.
    pub view: &'a View,
    pub ledger: &'a Ledger,
    pub mapping: &'a Mapping,
    pub scope: &'a FollowerScope,
    /// A command that `then` includes, and that has yet to be applied.
    pub pending: Option<EventId>,
    pub replays_ddl: bool,
}

/// The names that lead to an object, outermost first.
pub type Path = Vec<String>;

fn presences(objects: &Objects, id: ObjectId) -> impl DoubleEndedIterator<Item = (EventId, &Object)> {
    objects.states(id).iter().filter_map(|state| Some((state.since, &**state.object.as_ref()?)))
}

impl Naming<'_> {
    pub fn took(&self, at: EventId, object: &Object) -> bool {
        let table = object.owning_column();
        let is_command = self.then.objects.commands.contains_key(&at);
        !is_command || self.pending != Some(at) && self.ledger.took(at, table.map_or(object.unit.1, |column| column.1))
    }

    /// Whether the object itself came to the target, with the copy or by a command.
    pub fn is_own(&self, id: ObjectId) -> bool {
        presences(&self.then.objects, id).next().is_some_and(|(at, first)| self.took(at, first))
    }

    /// The name that the map gives it, with the schema if it gives that too.
    pub fn mapped(&self, object: &Object) -> Option<(Option<String>, String)> {
        match object.kind {
            ObjectKind::Table => self.mapping.of(object.id.1)?.to.clone(),
            ObjectKind::Column => {
                let root = self.then.now(self.then.root(object.id.1))?;
                let number =
                    if root.oid == object.id.1 { object.id.2 as i16 } else { root.column_named(&object.name)?.number };
                Some((None, self.mapping.of(root.oid)?.renamed.get(&number)?.clone()))
            }
            _ => None,
        }
    }

    /// Its parent and name, the likeliest first.
    fn places(&self, id: ObjectId) -> Vec<(Option<ObjectId>, String)> {
        let place = |object: &Object| (object.parent, title(object));
        let past: Vec<_> = presences(&self.then.objects, id).collect();
        let Some((last, _)) = past.last() else { return Vec::new() };
        let mut places = Vec::new();
        if self.is_own(id) {
            let mut expected = place(past[0].1);
            for pair in past.windows(2).filter(|pair| self.took(pair[1].0, pair[1].1)) {
                let before = place(pair[0].1);
                let after = place(pair[1].1);
                expected.0 = if before.0 == after.0 { expected.0 } else { after.0 };
                expected.1 = if before.1 == after.1 { expected.1 } else { after.1 };
            }
            places.push(expected);
        }
        // The operator may have made a rename by hand, or ahead of time.
        places.extend(
            past.iter().rev().take(if self.is_own(id) { 1 } else { past.len() }).map(|(_, object)| place(object)),
        );
        places.extend(presences(&self.latest.objects, id).filter(|(at, _)| at > last).map(|(_, object)| place(object)));
        let mut seen = std::collections::BTreeSet::new();
        places.retain(|place| seen.insert(place.clone()));
        places
    }

    fn all_paths(&self, id: ObjectId, parents: &dyn Fn(ObjectId) -> Vec<Path>) -> Vec<Path> {
        let mapped = self.then.objects.near(id, EventId::MAX).and_then(|object| self.mapped(object));
        let mut paths = Vec::new();
        for (parent, name) in self.places(id) {
            let name = mapped.as_ref().map_or(name, |(_, name)| name.clone());
            let above = match (mapped.as_ref().and_then(|(schema, _)| schema.clone()), parent) {
                (Some(schema), _) => vec![vec![schema]],
                (None, Some(parent)) => parents(parent),
                (None, None) => vec![Vec::new()],
            };
            paths.extend(above.into_iter().map(|path| [path, vec![name.clone()]].concat()));
        }
        paths
    }

    fn expected(&self, id: ObjectId) -> Vec<Path> {
        let mut paths = self.all_paths(id, &|parent| self.expected(parent));
        paths.truncate(1);
        paths
    }

    /// Where to look for it, in turn. `found` knows where some of the objects above it are.
    pub fn paths(&self, id: ObjectId, found: &dyn Fn(ObjectId) -> Option<Path>) -> Vec<Path> {
        let objects = &self.then.objects;
        let Some(object) = objects.near(id, EventId::MAX) else { return Vec::new() };
        let mut paths =
            self.all_paths(id, &|parent| found(parent).map_or_else(|| self.paths(parent, found), |path| vec![path]));
        let expected = if self.is_own(id) { self.expected(id) } else { Vec::new() };
        let is_claimed = |path: &Path| {
            let is_rival = |other: &&std::sync::Arc<Object>| other.id != id && other.kind == object.kind;
            let claims =
                |other: &std::sync::Arc<Object>| self.is_own(other.id) && self.expected(other.id).contains(path);
            match object.unit == id {
                true => objects.current().filter(is_rival).any(claims),
                false => objects.within(object.unit).filter(is_rival).any(claims),
            }
        };
        paths.dedup();
        paths.retain(|path| expected.contains(path) || !is_claimed(path));
        paths
    }

    /// The target may do without it: it was never meant to get it, or it has dropped it early.
    pub fn is_dispensable(&self, id: ObjectId) -> bool {
        let is_dropped = self.latest.objects.states(id).last().is_some_and(|last| last.object.is_none());
        if self.is_own(id) { is_dropped } else { !self.replays_ddl }
    }
}
